// The rollout browser. Model text only ever goes into textContent.
const runs = JSON.parse(document.getElementById("data").textContent);
const [run, step, colour] = ["run", "step", "colour"].map((id) => document.getElementById(id));

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function showSteps() {
  step.replaceChildren(...runs[run.value].steps.map((found, i) => new Option(found.step, i)));
  step.selectedIndex = step.length - 1;
  showRollouts();
}

function showRollouts() {
  const { count, rollouts } = runs[run.value].steps[step.value];
  // One outlier must not wash the other tokens out.
  const sizes = rollouts.flatMap((rollout) => rollout[colour.value].map(Math.abs)).sort((a, b) => a - b);
  const scale = Math.max(sizes[Math.floor(0.95 * (sizes.length - 1))] ?? 0, 0.01);
  document.getElementById("scale").textContent =
    `${rollouts.length} of the step's ${count} rollouts, from best to worst. Blue is above 0 and orange below, ` +
    `at full strength from ${scale.toPrecision(2)}. Point at a token for its numbers.`;
  document.getElementById("rollouts").replaceChildren(...rollouts.map((rollout) => card(rollout, scale)));
}

function card(rollout, scale) {
  const response = element("div", "text response", rollout.response);
  rollout.tokens.forEach((text, i) => {
    const value = rollout[colour.value][i];
    const token = element("span", "token", text);
    const strength = 0.55 * Math.min(1, Math.abs(value) / scale);
    token.style.backgroundColor = `rgb(${value > 0 ? "40 120 230" : "235 120 20"} / ${strength})`;
    token.title = `advantage ${rollout.advantage[i]}, KL ${rollout.kl[i]}`;
    response.append(token);
  });
  if (rollout.more) response.append("…");
  const article = element("article", "");
  article.append(element("div", "note", rollout.about), element("div", "text prompt", rollout.prompt), response);
  return article;
}

run.replaceChildren(...runs.map((found, i) => new Option(found.name, i)));
run.onchange = showSteps;
step.onchange = colour.onchange = showRollouts;
showSteps();
