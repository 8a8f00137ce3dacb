// The table of every metric at the chosen step, exactly as it was logged.
const REMEMBER_STEP_AFTER_MS = 200; // a held key would change the address more often than browsers allow

class StepValues {
  constructor(data) {
    this.data = data;
    this.onTyped = () => {};
    const step = Number.parseInt(remembered.get("step"));
    this.wasChosen = Number.isFinite(step);
    this.place = this.wasChosen ? closest(data.steps, step) : data.steps.length - 1;
    const input = Object.assign(byId("step"), { min: data.steps[0], max: data.steps.at(-1) });
    input.value = data.steps[this.place];
    input.oninput = () => {
      if (!Number.isFinite(input.valueAsNumber)) return;
      this.show(closest(data.steps, input.valueAsNumber));
      this.onTyped();
    };
    byId("values").hidden = false;
    this.fillTable();
  }

  choose(place) {
    byId("step").value = this.data.steps[place];
    this.show(place);
  }

  show(place) {
    this.place = place;
    this.wasChosen = true;
    this.fillTable();
    clearTimeout(this.timer);
    this.timer = setTimeout(() => remember("step", this.data.steps[place]), REMEMBER_STEP_AFTER_MS);
  }

  fillTable() {
    const { runs, metrics, steps } = this.data;
    const step = steps[this.place];
    const row = (metric) => [metric, ...runs.map((run) => numberText(run.columns.get(metric)?.[this.place]))];
    const rows = metrics.map(row).filter(([, ...texts]) => texts.some(Boolean));
    byId("values-table").replaceChildren(table([`Step ${step}`, ...runs.map((run) => runLabel(run))], rows));
    const isMissing = byId("step").valueAsNumber !== step;
    byId("values-note").textContent = isMissing ? `That step has no metrics. The closest is step ${step}.` : "";
  }
}
