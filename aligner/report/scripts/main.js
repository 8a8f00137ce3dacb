// Starts each part of the page that has something to show.
const data = await loadData();
for (const label of document.querySelectorAll("[data-run]")) label.prepend(swatch(data.runs[label.dataset.run]));

const withRollouts = data.runs.filter((run) => run.browser.choices.length);
if (withRollouts.length) {
  if (byId("before-and-after")) startBeforeAndAfter(data.runs);
  startRolloutBrowser(withRollouts);
  byId("run").parentElement.hidden = data.runs.length === 1;
}
if (data.steps.length) {
  const stepValues = new StepValues(data);
  if (byId("charts")) {
    const curves = new Curves(data, stepValues);
    queueMicrotask(() => curves.releaseCursor()); // uPlot lays a new chart out in a microtask
  }
}
// For tests and benchmarks: the milliseconds from the start of loading until the first full frame.
requestAnimationFrame(() => setTimeout(() => (document.body.dataset.ready = performance.now())));
