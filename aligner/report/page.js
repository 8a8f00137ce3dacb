// The rollout browser. Text from a model goes only into textContent, so it is never parsed as HTML.
const runs = JSON.parse(document.getElementById("data").textContent);
const runSelect = document.getElementById("run");
const stepSelect = document.getElementById("step");
const colourSelect = document.getElementById("colour");

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function showSteps() {
  stepSelect.replaceChildren(...runs[runSelect.value].steps.map(({ step }, i) => new Option(step, i)));
  stepSelect.selectedIndex = stepSelect.length - 1;
  showRollouts();
}

function showRollouts() {
  const { count, rollouts } = runs[runSelect.value].steps[stepSelect.value];
  const hasKl = rollouts.some((rollout) => rollout.kl.length);
  if (!hasKl) colourSelect.value = "advantage";
  colourSelect.parentElement.hidden = !hasKl;
  // The colour scale ends at the 95th percentile, so that one outlier does not make every other token pale.
  const sizes = rollouts.flatMap((rollout) => rollout[colourSelect.value].filter((_, i) => rollout.sampled[i] !== 0))
    .map(Math.abs).sort((a, b) => a - b);
  const scale = Math.max(sizes[Math.floor(0.95 * (sizes.length - 1))] ?? 0, 0.01);
  document.getElementById("scale").textContent =
    `${rollouts.length} of the step's ${count} rollouts, from best to worst. Blue is above 0 and orange below, ` +
    `at full strength from ${scale.toPrecision(2)}. Point at a token for its numbers.`;
  document.getElementById("rollouts").replaceChildren(...rollouts.map((rollout) => card(rollout, scale)));
}

function card(rollout, scale) {
  const response = element("div", "text response", rollout.response);
  rollout.tokens.forEach((text, i) => {
    if (rollout.sampled[i] === 0) {
      response.append(Object.assign(element("span", "context", text), { title: "context: not sampled, not trained on" }));
      return;
    }
    const value = rollout[colourSelect.value][i];
    const token = element("span", "token", text);
    const strength = 0.55 * Math.min(1, Math.abs(value) / scale);
    token.style.backgroundColor = `rgb(${value > 0 ? "40 120 230" : "235 120 20"} / ${strength})`;
    token.title = `advantage ${rollout.advantage[i]}` + (rollout.kl.length ? `, KL ${rollout.kl[i]}` : "");
    response.append(token);
  });
  if (rollout.more) response.append("…");
  const article = element("article", "");
  article.append(element("div", "note", rollout.about), element("div", "text prompt", rollout.prompt), response);
  return article;
}

runSelect.replaceChildren(...runs.map(({ name }, i) => new Option(name, i)));
runSelect.onchange = showSteps;
stepSelect.onchange = showRollouts;
colourSelect.onchange = showRollouts;
showSteps();
