// What a chart says of the step under the cursor.
const BRIEF_LINES = 3;

// A line with no value at that step gives its closest one, and names that one's step.
function readoutRows(lines, place, view, nearestLine) {
  const rows = lines.map((line) => {
    const own = line.places[closest(line.places, place)];
    let text = valueText(line, own, 6);
    if (own !== place) text += ` at step ${view.steps[own]}`;
    if (view.smoothing > 1 && line.kind === "training" && line.drawn[own] !== null) {
      text += ` (mean ${numberText(line.drawn[own], 4)})`;
    }
    const label = runLabel(line.run, `, ${line.kind}`);
    return element("div", line === nearestLine ? "nearest" : "", label, element("span", "value", text));
  });
  return [element("b", "", `Step ${view.steps[place]}`), ...rows];
}

// The line under every chart's title. Among many runs, it has room only for the one that is picked out.
function briefReadout(lines, place, view) {
  const shown = lines.length > BRIEF_LINES ? lines.filter((line) => line.run === view.pickedRun) : lines;
  const label = (line) => (view.runs.length > 1 ? swatch(line.run) : `${line.kind} `);
  const values = shown
    .filter((line) => line.values[place] !== undefined)
    .flatMap((line) => [" · ", label(line), numberText(line.values[place], 4)]);
  return [`step ${view.steps[place]}`, ...values];
}

function nonFiniteNote(lines, steps) {
  const places = new Set(lines.flatMap((line) => line.places.filter((place) => !Number.isFinite(line.values[place]))));
  if (!places.size) return "";
  const first = [...places].reduce((a, b) => Math.min(a, b));
  return `NaN or infinite at ${counted(places.size, "step")} from step ${steps[first]}, and not drawn there.`;
}
