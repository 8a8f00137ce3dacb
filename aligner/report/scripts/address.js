// Keeps the reader's choices in the address's fragment, so that Back, a reload and a copied link all restore them.
// The controls have autocomplete="off", or the browser would restore their values without what they show.
const remembered = new URLSearchParams(location.hash.slice(1));

function remember(name, value) {
  if (value === "") remembered.delete(name);
  else remembered.set(name, value);
  try {
    history.replaceState(null, "", `#${remembered}`);
  } catch {
    // A sandboxed frame, as in a notebook, may not change its address.
  }
}

// `options` are pairs of a value and a label. The remembered one is selected if it is among them.
function fillSelect(select, options, fallback) {
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  restoreSelect(select, fallback);
}

function restoreSelect(select, fallback) {
  const values = [...select.options].map((option) => option.value);
  select.value = [remembered.get(select.id), fallback].find((value) => values.includes(value)) ?? values[0];
}

function onChoice(select, show) {
  select.onchange = () => {
    remember(select.id, select.value);
    show();
  };
}

addEventListener("hashchange", () => location.reload());
