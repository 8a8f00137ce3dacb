// The charts, and what they share: the legend, the zoom, the smoothing and the cursor.
class Curves {
  constructor(data, stepValues) {
    this.runs = data.runs;
    this.steps = data.steps;
    this.stepValues = stepValues;
    this.charts = [];
    const hidden = (remembered.get("hide") ?? "").split(",");
    this.hiddenRuns = new Set(this.runs.filter((run) => hidden.includes(String(run.index))));
    this.setRange(...(remembered.get("steps")?.split("-").map(Number) ?? []));
    restoreSelect(byId("smooth"));
    byId("marks-note").hidden = !this.runs.some((run) => run.marks.length);
    if (this.runs.length > 1) byId("legend").append(...this.runs.map((run) => this.legendEntry(run)));

    const extraGrid = element("div", "charts");
    byId("charts").append(extraGrid);
    for (const name of new Set(data.charts.map((chart) => chart.data_set))) {
      const grid = element("div", "charts");
      byId("charts").append(name ? element("h3", "", `Only ${name}`) : "", grid);
      const descriptions = data.charts.filter((chart) => chart.data_set === name);
      this.charts.push(...descriptions.map((description) => new Chart(description, this, grid)));
    }
    fillSelect(byId("extra"), [["", "nothing else"], ...data.metrics.map((metric) => [metric, metric])]);
    this.showExtraChart(extraGrid);

    onChoice(byId("extra"), () => this.showExtraChart(extraGrid));
    onChoice(byId("smooth"), () => this.charts.forEach((chart) => chart.plot.setData(chart.data())));
    byId("from").onchange = byId("to").onchange = () => this.zoom(byId("from").valueAsNumber, byId("to").valueAsNumber);
    byId("reset").onclick = () => this.zoom();
    stepValues.onTyped = () => this.releaseCursor();
    addEventListener("pointerdown", (event) => event.target.closest(".plot") || this.releaseCursor());
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.charts.forEach((chart) => chart.plot.redraw());
  }

  get smoothing() {
    return Number(byId("smooth").value);
  }

  get chosenPlace() {
    return this.stepValues.place;
  }

  // An axis needs some width, even if there is only one step.
  get axisRange() {
    return this.from < this.to ? [this.from, this.to] : [this.from - 0.5, this.to + 0.5];
  }

  shows(step) {
    return step >= this.from && step <= this.to;
  }

  legendEntry(run) {
    const entry = button(runLabel(run), () => {
      if (!this.hiddenRuns.delete(run)) this.hiddenRuns.add(run);
      entry.ariaPressed = !this.hiddenRuns.has(run);
      remember("hide", [...this.hiddenRuns].map(({ index }) => index).join());
      this.charts.forEach((chart) => chart.showRuns());
      this.pickRun(this.hiddenRuns.has(run) ? undefined : run);
    });
    entry.ariaPressed = !this.hiddenRuns.has(run);
    entry.onpointerenter = entry.onfocus = () => this.pickRun(this.hiddenRuns.has(run) ? undefined : run);
    entry.onpointerleave = entry.onblur = () => this.pickRun(undefined);
    return entry;
  }

  pickRun(run) {
    this.pickedRun = run;
    this.charts.forEach((chart) => chart.showPickedRun());
    this.releaseCursor();
  }

  showExtraChart(grid) {
    this.extraChart?.plot.destroy();
    this.charts = this.charts.filter((chart) => chart !== this.extraChart);
    this.extraChart = undefined;
    grid.replaceChildren();
    const metric = byId("extra").value;
    if (!metric) return;
    const line = { kind: metric.startsWith("val/") ? "validation" : "training", metrics: [metric] };
    this.extraChart = new Chart({ title: metric, lines: [line] }, this, grid);
    this.charts.push(this.extraChart);
  }

  // A missing bound is the first or the last step.
  setRange(from, to) {
    const [first, last] = [this.steps[0], this.steps.at(-1)];
    const within = (step, missing) => (Number.isFinite(step) ? Math.min(last, Math.max(first, step)) : missing);
    [this.from, this.to] = [within(from, first), within(to, last)].sort((a, b) => a - b);
    byId("from").value = this.from;
    byId("to").value = this.to;
  }

  zoom(from, to) {
    this.setRange(from, to);
    remember("steps", from === undefined ? "" : `${this.from}-${this.to}`);
    this.charts.forEach((chart) => chart.showRange());
    this.moveCursor(this.cursorPlace, this.activeChart);
  }

  zoomBy(factor) {
    const centre = this.steps[this.chosenPlace];
    const scaled = (distance) => Math.ceil(Math.max(1, distance) * factor);
    this.zoom(centre - scaled(centre - this.from), centre + scaled(this.to - centre));
  }

  panTo(place) {
    const step = this.steps[place];
    if (this.shows(step)) return;
    const half = Math.ceil((this.to - this.from) / 2);
    this.zoom(step - half, step + half);
  }

  chooseStep(place) {
    this.stepValues.choose(place);
  }

  // `chart` is the one that shows its full readout, if any does.
  moveCursor(place, chart, nearestLine) {
    this.cursorPlace = place;
    this.activeChart = chart;
    this.charts.forEach((each) => each.showCursor(place, nearestLine));
  }

  // The cursor goes back to the step that was chosen, if one was.
  releaseCursor() {
    this.moveCursor(this.stepValues.wasChosen ? this.chosenPlace : undefined);
  }
}
