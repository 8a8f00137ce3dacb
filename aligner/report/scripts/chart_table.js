// A chart's exact values as a table, a page at a time.
const TABLE_ROWS = 100;

function openChartTable(title, lines, places, steps) {
  const dialog = byId("chart-table");
  const position = element("span", "note");
  const body = Object.assign(element("div", "wide"), { tabIndex: 0 });
  let start = 0;
  const earlier = button("Earlier", () => turn(-TABLE_ROWS));
  const later = button("Later", () => turn(TABLE_ROWS));
  function turn(rows) {
    start += rows;
    const page = places.slice(start, start + TABLE_ROWS);
    const headings = ["Step", ...lines.map((line) => runLabel(line.run, `, ${line.kind}`))];
    const row = (place) => [String(steps[place]), ...lines.map((line) => valueText(line, place))];
    body.replaceChildren(table(headings, page.map(row)));
    position.textContent = `Rows ${Math.min(start + 1, places.length)} to ${start + page.length} of ${places.length}`;
    earlier.disabled = start === 0;
    later.disabled = start + TABLE_ROWS >= places.length;
  }
  turn(0);
  const controls = element("p", "controls", button("Close", () => dialog.close()), earlier, later, position);
  dialog.replaceChildren(element("h3", "", title), controls, body);
  dialog.showModal();
}
