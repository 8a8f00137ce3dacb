// The controls that choose which rollouts to show, and the scale of their colours.
const FIRST_ROLLOUTS = 16;

// The scale ends at the 95th percentile, so that one outlier does not make every other token pale.
function colourLimit(cards, quantity) {
  const sizes = cards
    .flatMap((card) => (card.numbers[quantity] ?? []).filter((_, i) => card.sampled[i] !== 0))
    .map(Math.abs)
    .sort((a, b) => a - b);
  const size = sizes[Math.floor(0.95 * (sizes.length - 1))] || sizes.at(-1) || 0;
  return Number(Math.max(size, 0.01).toPrecision(2));
}

function colourScale(quantity, limit) {
  const shares = quantity === "log-prob" ? [-1, 0] : [-1, 0, 1];
  const ramp = element("i", "");
  ramp.style.background = `linear-gradient(to right, ${shares.map(tokenColour)})`;
  const labels = shares.map((share) => element("span", "", `${["≤ ", "", "≥ "][share + 1]}${share * limit}`));
  const help = `Colour is each token's ${quantity}. For its numbers, point at it, tap it, or use the arrow keys. ` +
    "A dotted box is a token of no width, such as part of a character.";
  return [element("p", "", help), element("div", "ramp", ramp, element("div", "", ...labels))];
}

function startRolloutBrowser(runs) {
  const [runSelect, choiceSelect, orderSelect, colourSelect] = ["run", "choice", "order", "colour"].map(byId);
  const browser = () => runs.find((run) => String(run.index) === runSelect.value).browser;

  function showChoices() {
    const { choices } = browser();
    const lastStep = choices.findLast(({ key }) => key.startsWith("Step "));
    fillSelect(choiceSelect, choices.map(({ key, label }) => [key, label]), lastStep?.key);
    showRollouts();
  }

  function showRollouts() {
    const { key, note, cards } = browser().choices[choiceSelect.selectedIndex];
    const quantities = [...new Set(cards.flatMap((card) => Object.keys(card.numbers)))];
    fillSelect(colourSelect, quantities.map((quantity) => [quantity, quantity]));
    colourSelect.parentElement.hidden = quantities.length < 2;
    const isExtreme = key === "best" || key === "worst";
    orderSelect.parentElement.hidden = isExtreme;
    const ordered = orderSelect.value === "worst" && !isExtreme ? cards.toReversed() : cards;
    const quantity = colourSelect.value;
    const limit = colourLimit(cards, quantity);
    byId("sample").textContent = `${note} ${browser().note}`;
    byId("scale").replaceChildren(...(quantity ? colourScale(quantity, limit) : []));
    byId("rollouts").replaceChildren(pagedList(ordered, FIRST_ROLLOUTS, (card) => rolloutCard(card, quantity, limit)));
  }

  fillSelect(runSelect, runs.map((run) => [run.index, run.name]));
  restoreSelect(orderSelect);
  onChoice(runSelect, showChoices);
  for (const select of [choiceSelect, orderSelect, colourSelect]) onChoice(select, showRollouts);
  showChoices();
  byId("browser").hidden = false;
}
