// One rollout, with its tokens coloured. Their numbers can be read by pointer, by touch, by keyboard and as a table.
const NO_WIDTH = /^[\p{M}\p{Cf}\p{Zl}\p{Zp}\0-\x08\x0b-\x1f\x7f-\x9f]*$/u;
const INVISIBLE_CHARACTER = /[\p{Cf}\p{Zl}\p{Zp}\x7f-\x9f]/gu;
const CONTEXT_NOTE = "context: not sampled, not trained on";

// `share` runs from -1 to 1.
function tokenColour(share) {
  return `rgb(${share > 0 ? "40 120 230" : "235 120 20"} / ${0.55 * Math.min(1, Math.abs(share))})`;
}

function quotedToken(text) {
  if (!text) return "(no text of its own)";
  return JSON.stringify(text).replace(INVISIBLE_CHARACTER, (found) => `\\u{${found.codePointAt(0).toString(16)}}`);
}

const tokenNumberText = (value) => String(value ?? "not finite");

// The spans are plain inline ones, so the browser orders right-to-left text across them as it would without them.
function tokenSpan(card, index, quantity, limit) {
  const text = card.tokens[index];
  const isContext = card.sampled[index] === 0;
  const span = element("span", isContext ? "context" : "token", text);
  span.classList.toggle("no-width", NO_WIDTH.test(text));
  span.classList.toggle("line-break", /^[\r\n]+$/.test(text));
  span.classList.toggle("special", /^<.+>$/.test(text)); // or its brackets would be reordered after right-to-left text
  if (!isContext) span.style.backgroundColor = tokenColour((card.numbers[quantity]?.[index] ?? 0) / limit);
  return span;
}

function tokenReadout(card, index) {
  const numbers = Object.entries(card.numbers).map(([name, values]) => `${name} ${tokenNumberText(values[index])}`);
  const text = card.sampled[index] === 0 ? CONTEXT_NOTE : numbers.join(", ");
  return [`Token ${index + 1}, `, element("bdi", "", quotedToken(card.tokens[index])), `: ${text}`];
}

function tokenTable(card) {
  const details = element("details", "note", element("summary", "", "Tokens as a table"));
  const columns = Object.values(card.numbers);
  const row = (text, i) => {
    const numbers = columns.map((values) => (card.sampled[i] === 0 ? "context" : tokenNumberText(values[i])));
    return [String(i + 1), element("bdi", "", quotedToken(text)), ...numbers];
  };
  const headings = ["Token", "Text", ...Object.keys(card.numbers)];
  const fill = () => details.append(element("div", "wide", table(headings, card.tokens.map(row))));
  details.addEventListener("toggle", fill, { once: true });
  return details;
}

function colouredResponse(card, quantity, limit) {
  const spans = card.tokens.map((_, index) => tokenSpan(card, index, quantity, limit));
  const response = Object.assign(element("div", "text response", ...spans), { tabIndex: 0, dir: "auto" });
  const readout = Object.assign(element("p", "note token-numbers"), { role: "status" });
  let chosen = -1;
  function choose(index) {
    if (!spans[index]) return;
    spans[chosen]?.classList.remove("chosen");
    chosen = index;
    spans[index].classList.add("chosen");
    readout.replaceChildren(...tokenReadout(card, index));
  }
  response.onpointerover = response.onclick = (event) => choose(spans.indexOf(event.target));
  response.onfocus = () => chosen < 0 && choose(0);
  response.onkeydown = (event) => {
    const forward = getComputedStyle(response).direction === "rtl" ? -1 : 1;
    const targets = { ArrowLeft: chosen - forward, ArrowRight: chosen + forward, Home: 0, End: spans.length - 1 };
    if (!(event.key in targets) || event.altKey || event.metaKey) return;
    event.preventDefault();
    choose(targets[event.key]);
    spans[chosen].scrollIntoView({ block: "nearest" });
  };
  return [response, readout];
}

function rolloutCard(card, quantity, limit) {
  const article = element("article", "", element("div", "note about", card.about), textBlock("prompt", card.prompt));
  if (!card.tokens.length) {
    article.append(textBlock("response", card.response));
    return article;
  }
  if (card.is_blank) article.append(textBlock("response", ""));
  const [response, readout] = colouredResponse(card, quantity, limit);
  const more = `${counted(card.more_tokens, "more token")} left out. \`aligner rollouts\` shows the whole response.`;
  article.append(response, card.more_tokens ? element("p", "note", more) : "", readout, tokenTable(card));
  return article;
}
