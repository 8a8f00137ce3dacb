// One chart, drawn by uPlot. `view` is the Curves object, which holds the zoom and cursor that all charts share.
const CHART_HEIGHT = 190;
const PIXELS_PER_RING = 7;
const SNAP_PIXELS = 2;
const STEP_SPACINGS = [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) => [1, 2, 5].map((factor) => factor * 10 ** power));

function tickText(value) {
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(10));
  return size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

class Chart {
  constructor(description, view, parent) {
    this.view = view;
    this.title = description.title;
    this.lines = linesOf(description, view.runs);
    this.places = [...new Set(this.lines.flatMap((line) => line.places))].sort((a, b) => a - b);
    this.steps = this.places.map((place) => view.steps[place]);

    this.brief = element("p", "note at-step");
    this.area = Object.assign(element("div", "plot"), { tabIndex: 0, role: "application" });
    this.area.ariaLabel = `${this.title}. The arrow keys move through the steps.`;
    this.readout = Object.assign(element("div", "readout"), { hidden: true, role: "status" });
    const tableButton = button("Table", () => this.openTable());
    tableButton.ariaLabel = `${this.title} as a table`;
    const caption = element("figcaption", "", element("bdi", "", this.title), tableButton);
    const note = element("p", "note", nonFiniteNote(this.lines, view.steps));
    this.figure = element("figure", "", caption, this.brief, this.area, note, this.readout);
    parent.append(this.figure);

    this.plot = new uPlot(this.options(), this.data(), this.area);
    this.listen();
    new ResizeObserver(() => {
      const width = this.area.clientWidth;
      if (width && width !== this.plot.width) this.plot.setSize({ width, height: CHART_HEIGHT });
    }).observe(this.figure);
  }

  get shownLines() {
    return this.lines.filter((line) => !this.view.hiddenRuns.has(line.run));
  }

  data() {
    for (const line of this.lines) line.drawn = valuesToDraw(line, this.view.smoothing);
    return [this.view.steps, ...this.lines.map((line) => line.drawn)];
  }

  options() {
    const axis = {
      stroke: () => pageColour("--faint"),
      grid: { stroke: () => pageColour("--line"), width: 1 },
      ticks: { show: false },
      font: "11px system-ui, sans-serif",
    };
    const widthOfLabels = (_, labels) => 16 + 6.5 * Math.max(4, ...(labels ?? []).map((label) => label.length));
    return {
      width: this.area.clientWidth,
      height: CHART_HEIGHT,
      padding: [8, 18, 0, 0],
      legend: { show: false },
      focus: { alpha: 0.15 },
      cursor: { y: false, points: { show: false }, drag: { setScale: false, dist: 5 }, bind: { dblclick: () => null } },
      scales: { x: { time: false, range: () => this.view.axisRange }, y: { range: valueRange } },
      axes: [
        { ...axis, size: 26, incrs: STEP_SPACINGS, values: (_, ticks) => ticks.map(String) },
        { ...axis, size: widthOfLabels, values: (_, ticks) => ticks.map(tickText) },
      ],
      series: [{}, ...this.lines.map((line) => this.series(line))],
      hooks: { setSelect: [() => this.zoomToSelection()], draw: [() => this.drawMarks()] },
    };
  }

  series(line) {
    const stroke = () => pageColour(runColourName(line.run));
    const isValidation = line.kind === "validation";
    const besideTraining = isValidation && this.lines.some((other) => other.kind === "training");
    const hasRoomForPoints = (plot, _, first, last) => {
      const count = line.places.filter((place) => place >= first && place <= last).length;
      return count * PIXELS_PER_RING * (isValidation ? 1 : 3) < plot.bbox.width / devicePixelRatio;
    };
    return {
      show: !this.view.hiddenRuns.has(line.run),
      stroke: besideTraining ? () => pageColour("--ink") : stroke,
      width: besideTraining ? 1 : 1.5,
      dash: (besideTraining ? [4, 3] : runDash(line.run)).map((length) => length * devicePixelRatio),
      // Rings are hollow, so that they hide no training value.
      points: { show: hasRoomForPoints, size: isValidation ? 7 : 4, width: 1.2, fill: isValidation ? "#0000" : stroke },
    };
  }

  drawMarks() {
    const { ctx, bbox } = this.plot;
    ctx.save();
    ctx.setLineDash([2, 3].map((length) => length * devicePixelRatio));
    ctx.lineWidth = devicePixelRatio;
    for (const run of new Set(this.shownLines.map((line) => line.run))) {
      ctx.strokeStyle = pageColour(runColourName(run));
      ctx.beginPath();
      for (const step of run.marks.filter((mark) => this.view.shows(mark))) {
        const x = this.plot.valToPos(step, "x", true);
        ctx.moveTo(x, bbox.top);
        ctx.lineTo(x, bbox.top + bbox.height);
      }
      ctx.stroke();
    }
    ctx.restore();
  }

  listen() {
    const { view, area } = this;
    const { over } = this.plot;
    const point = (event) => {
      const box = over.getBoundingClientRect();
      const place = this.placeAt(event.clientX - box.left);
      view.moveCursor(place, this, this.nearestLine(place, event.clientY - box.top));
      return place;
    };
    over.onpointermove = point;
    over.onpointerdown = (event) => view.chooseStep(point(event));
    over.onpointerup = (event) => view.chooseStep(point(event));
    over.onpointerleave = (event) => event.pointerType === "touch" || view.releaseCursor();
    over.ondblclick = () => view.zoom();
    area.onfocus = () => area.matches(":focus-visible") && this.moveTo(this.chosenIndex());
    area.onblur = () => view.activeChart === this && view.releaseCursor();
    area.onkeydown = (event) => this.handleKey(event);
  }

  // Where a pixel spans many steps, a pointer could not hit a validated one, so those attract it.
  placeAt(left) {
    const { plot, view } = this;
    const place = this.places[closest(this.steps, plot.posToVal(left, "x"))];
    const validated = this.shownLines
      .filter((line) => line.kind === "validation")
      .map((line) => line.places[closest(line.places, place)]);
    return validated.find((each) => Math.abs(plot.valToPos(view.steps[each], "x") - left) < SNAP_PIXELS) ?? place;
  }

  chosenIndex() {
    return closest(this.steps, this.view.steps[this.view.chosenPlace]);
  }

  handleKey(event) {
    if (event.ctrlKey || event.altKey || event.metaKey) return;
    const index = this.chosenIndex();
    const leap = Math.ceil(this.places.length / 20);
    const action = {
      ArrowLeft: () => this.moveTo(index - 1),
      ArrowRight: () => this.moveTo(index + 1),
      PageUp: () => this.moveTo(index - leap),
      PageDown: () => this.moveTo(index + leap),
      Home: () => this.moveTo(0),
      End: () => this.moveTo(Infinity),
      "+": () => this.view.zoomBy(0.5),
      "=": () => this.view.zoomBy(0.5),
      "-": () => this.view.zoomBy(2),
      0: () => this.view.zoom(),
      Escape: () => this.view.releaseCursor(),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }

  moveTo(index) {
    const place = this.places[Math.max(0, Math.min(this.places.length - 1, index))];
    this.view.panTo(place);
    this.view.chooseStep(place);
    this.view.moveCursor(place, this);
  }

  nearestLine(place, top) {
    const lines = this.shownLines.filter((line) => Number.isFinite(line.drawn[place]));
    const distances = lines.map((line) => Math.abs(this.plot.valToPos(line.drawn[place], "y") - top));
    return lines[distances.indexOf(Math.min(...distances))];
  }

  zoomToSelection() {
    const { left, width } = this.plot.select;
    if (!width) return;
    const [from, to] = [left, left + width].map((position) => this.plot.posToVal(position, "x"));
    this.plot.setSelect({ left: 0, width: 0 }, false);
    this.view.zoom(Math.floor(from), Math.ceil(to));
  }

  // With an undefined `place`, it hides the cursor.
  showCursor(place, nearestLine) {
    const { view, plot, readout } = this;
    const step = view.steps[place];
    if (!this.plot.over.matches(":hover:active")) { // uPlot is following a drag with its own cursor
      plot.setCursor({ left: view.shows(step) ? plot.valToPos(step, "x") : -10, top: 0 });
    }
    this.brief.replaceChildren(...(place === undefined ? [] : briefReadout(this.shownLines, place, view)));
    readout.hidden = view.activeChart !== this;
    if (readout.hidden) return;
    readout.replaceChildren(...readoutRows(this.shownLines, place, view, nearestLine));
    const { top, bottom } = this.figure.getBoundingClientRect();
    const roomBelow = innerHeight - bottom;
    readout.classList.toggle("above", roomBelow < readout.offsetHeight && top > roomBelow);
  }

  showRange() {
    const [min, max] = this.view.axisRange;
    this.plot.batch(() => this.plot.setScale("x", { min, max }));
  }

  showRuns() {
    this.lines.forEach((line, i) => this.plot.setSeries(i + 1, { show: !this.view.hiddenRuns.has(line.run) }));
  }

  // Dims the lines of all runs but the one that is picked out.
  showPickedRun() {
    const index = this.lines.findIndex((line) => line.run === this.view.pickedRun);
    this.plot.setSeries(index < 0 ? null : index + 1, { focus: true });
  }

  openTable() {
    const places = this.places.filter((place) => this.view.shows(this.view.steps[place]));
    openChartTable(this.title, this.shownLines, places, this.view.steps);
  }
}

// uPlot's own range, except that it would draw a line of zeros on a scale up to 100.
function valueRange(_, min, max) {
  if (min === null) return [null, null];
  return min === 0 && max === 0 ? [0, 1] : uPlot.rangeNum(min, max, 0.1, true);
}
