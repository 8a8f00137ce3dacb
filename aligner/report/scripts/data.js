// Unpacks what page_data.py wrote.
async function unpack(id) {
  const text = atob(byId(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
}

// `steps` has every step of every run. A run's `columns` map each metric to an array with a place for each of those,
// which is undefined where the run logged nothing.
async function loadData() {
  const { runs, charts } = JSON.parse(new TextDecoder().decode(await unpack("description")));
  const steps = [...new Set(runs.flatMap((run) => run.steps))].sort((a, b) => a - b);
  const places = new Map(steps.map((step, place) => [step, place]));
  const bytes = new DataView(await unpack("metrics"));
  let offset = 0;
  runs.forEach((run, index) => {
    const rowPlaces = run.steps.map((step) => places.get(step));
    run.index = index;
    run.columns = new Map();
    for (const metric of run.metrics) {
      const column = new Array(steps.length).fill(undefined);
      const flags = offset;
      offset += rowPlaces.length;
      rowPlaces.forEach((place, row) => {
        if (!bytes.getUint8(flags + row)) return;
        column[place] = bytes.getFloat64(offset, true);
        offset += 8;
      });
      run.columns.set(metric, column);
    }
  });
  const metrics = [...new Set(runs.flatMap((run) => run.metrics))].sort();
  return { runs, charts, steps, metrics };
}

// The index of the number in `sorted` that is closest to `wanted`.
function closest(sorted, wanted) {
  let low = 0;
  let high = sorted.length - 1;
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < wanted) low = middle;
    else high = middle;
  }
  return wanted - sorted[low] <= sorted[high] - wanted ? low : high;
}
