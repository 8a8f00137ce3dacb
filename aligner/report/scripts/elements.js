// Builds elements. A string becomes a text node, so text from a model or a user is never parsed as HTML.
const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function button(text, onclick) {
  return Object.assign(element("button", "", text), { onclick });
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

// The first cell of each row is its heading.
function table(headings, rows) {
  const heading = (content, scope) => Object.assign(element("th", "", content), { scope });
  const row = ([first, ...rest]) =>
    element("tr", "", heading(first, "row"), ...rest.map((content) => element("td", "", content)));
  const head = element("thead", "", element("tr", "", ...headings.map((content) => heading(content, "col"))));
  return element("table", "", head, element("tbody", "", ...rows.map(row)));
}

// Shows the first items, with a button that says how many there are and adds more.
function pagedList(items, firstCount, render) {
  const list = element("div", "");
  const more = button("", () => add(50));
  function add(count) {
    list.append(...items.slice(list.children.length, list.children.length + count).map(render));
    more.textContent = `Showing ${list.children.length} of ${items.length}. Show more`;
    more.hidden = list.children.length === items.length;
  }
  add(firstCount);
  return element("div", "", list, more);
}
