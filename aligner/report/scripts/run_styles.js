// Gives each run a colour from page.css and, once those are used up, a dash pattern.
const RUN_COLOURS = 12;
const RUN_DASHES = [[], [7, 3], [2, 3], [8, 3, 2, 3]];

const pageColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const runColourName = (run) => `--run${run.index % RUN_COLOURS}`;
const runDash = (run) => RUN_DASHES[Math.floor(run.index / RUN_COLOURS) % RUN_DASHES.length];

function swatch(run) {
  const [image, line] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  image.setAttribute("class", "swatch");
  image.setAttribute("aria-hidden", "true");
  line.setAttribute("d", "M0 5H22");
  Object.assign(line.style, { stroke: `var(${runColourName(run)})`, strokeWidth: 4, strokeDasharray: runDash(run) });
  image.append(line);
  return image;
}

function runLabel(run, suffix = "") {
  return element("span", "run", swatch(run), element("bdi", "", run.name), suffix);
}
