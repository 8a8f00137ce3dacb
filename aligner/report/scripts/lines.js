// A line is one run's values of one metric. `places` are the indexes, among all steps, at which it has a value.
function linesOf(chart, runs) {
  return runs.flatMap((run) => chart.lines.flatMap(({ kind, metrics }) => {
    const columns = metrics.map((metric) => run.columns.get(metric)).filter(Boolean);
    if (!columns.length) return [];
    const values = columns.reduce((first, next) => first.map((value, place) => value ?? next[place]));
    const errors = kind === "validation" ? run.columns.get(`${metrics[0]}_stderr`) : undefined;
    const places = [...values.keys()].filter((place) => values[place] !== undefined);
    return [{ run, kind, values, errors, places, drawn: values }];
  }));
}

// Each training value becomes the mean of the last `width`. To uPlot, null is a gap, and it draws across undefined.
function valuesToDraw(line, width) {
  const drawn = line.values.map((value) => (value === undefined || Number.isFinite(value) ? value : null));
  if (width === 1 || line.kind === "validation") return drawn;
  const places = line.places.filter((place) => drawn[place] !== null);
  places.forEach((place, last) => {
    const first = Math.max(0, last - width + 1);
    let sum = 0;
    for (let i = first; i <= last; i++) sum += line.values[places[i]];
    drawn[place] = sum / (last - first + 1);
  });
  return drawn;
}

// Without `digits`, this is the shortest text that reads back as the same float, as in metrics.jsonl.
function numberText(value, digits) {
  if (value === undefined) return "";
  return String(digits && !Number.isInteger(value) ? Number(value.toPrecision(digits)) : value);
}

function valueText(line, place, digits) {
  const error = line.errors?.[place];
  const value = numberText(line.values[place], digits);
  return Number.isFinite(error) ? `${value} ± ${numberText(error, digits && 2)}` : value;
}
