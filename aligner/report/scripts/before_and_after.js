// Responses to the same prompts in a run's first and last validation.
const OUTCOME_TITLES = { worse: "Got worse", better: "Improved", same: "Scored the same" };
const FIRST_PROMPTS = { worse: 4, better: 4, same: 2 };

function textBlock(className, text) {
  if (!text.trim()) return element("div", "blank", className === "prompt" ? "(empty prompt)" : "(empty response)");
  return Object.assign(element("div", `text ${className}`, text), { dir: "auto" });
}

function changeCard({ source, prompt, before, after }, steps) {
  const column = (heading, block) => element("div", "", element("div", "note", heading), block);
  const sides = [before, after].map(({ score, response }, i) =>
    column(`Step ${steps[i]}: ${score}`, textBlock("", response)));
  const promptColumn = column(source ? `Prompt of ${source}` : "Prompt", textBlock("prompt", prompt));
  return element("article", "change", promptColumn, ...sides);
}

function outcomeSection(name, { count, prompts }, steps) {
  const which = name === "same" ? "" : " that changed most";
  const sample = prompts.length < count ? `This page holds a sample: the ${prompts.length}${which}.` : "";
  const list = pagedList(prompts, FIRST_PROMPTS[name], (change) => changeCard(change, steps));
  const title = element("h3", "", `${OUTCOME_TITLES[name]}: ${counted(count, "prompt")}`);
  return element("section", name, title, element("p", "note", sample), list);
}

function changeSections({ steps, unmatched, outcomes }) {
  const { worse, better, same } = outcomes;
  const total = counted(worse.count + better.count + same.count, "validation prompt");
  let summary = `Of ${total}, ${better.count} improved from step ${steps[0]} to step ${steps[1]}, ` +
    `${worse.count} got worse and ${same.count} scored the same. The largest changes come first.`;
  if (unmatched) summary += ` Left out, as only one of the two validations has them: ${counted(unmatched, "prompt")}.`;
  const present = Object.entries(outcomes).filter(([, outcome]) => outcome.count);
  return [element("p", "", summary), ...present.map(([name, outcome]) => outcomeSection(name, outcome, steps))];
}

function startBeforeAndAfter(runs) {
  const select = byId("compared");
  fillSelect(select, runs.map((run) => [run.index, run.name]), String(runs.findIndex((run) => run.changes)));
  select.closest("p").hidden = runs.length === 1;
  function show() {
    const { changes } = runs[select.value];
    const nothing = element("p", "note", "There is nothing to compare: the run has fewer than two validations.");
    byId("changes").replaceChildren(...(changes ? changeSections(changes) : [nothing]));
  }
  onChoice(select, show);
  show();
  byId("before-and-after").hidden = false;
}
