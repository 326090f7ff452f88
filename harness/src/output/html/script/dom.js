// Builds elements. A string child is always text, and the page's policy forbids parsing markup.

/** Drops the children that a condition left out. */
const withoutEmpty = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false) element.setAttribute(name, value);
  }
  element.append(...withoutEmpty(children));
  return element;
}

const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const wrap = (tag, ...children) => html(tag, {}, children);
const div = (name, ...children) => html("div", { class: name }, children);
const span = (name, ...children) => html("span", { class: name }, children);
const quiet = (...children) => html("p", { class: "quiet" }, children);
const button = (name, onclick, ...children) =>
  html("button", { type: "button", class: name, onclick }, children);
const replace = (element, ...children) => element.replaceChildren(...withoutEmpty(children));
const cssShare = (share) => `${(100 * share).toFixed(3)}%`;

const figure = (caption, ...children) => wrap("figure", wrap("figcaption", caption), children);

function section(id, title, remark, ...children) {
  const attributes = { id, class: "part", tabindex: -1, "aria-label": title };
  const heading = div("heading", wrap("h2", title), remark && quiet(remark));
  return html("section", attributes, heading, children);
}

/** Draws the first `step` items, and further ones on request. */
function showMoreList(name, items, step, draw) {
  const list = div(name);
  const more = button("plain more", () => {
    const first = add();
    first.tabIndex = -1;
    first.focus({ preventScroll: true });
  });
  function add() {
    const start = list.children.length;
    list.append(...items.slice(start, start + step).map((item, at) => draw(item, start + at)));
    const left = items.length - list.children.length;
    more.textContent = `Show more (${number(left)} left)`;
    more.hidden = left === 0;
    return list.children[start];
  }
  add();
  return [list, more];
}

/** A <details> element whose content is built when it is first opened. */
function collapsed(title, build) {
  const details = wrap("details", wrap("summary", title));
  details.addEventListener("toggle", () => fill(details, {}, [build()]), { once: true });
  return details;
}

function table(header, rows) {
  const row = (tag, cells) => wrap("tr", ...cells.map((cell) => wrap(tag, cell)));
  const body = rows.map((cells) => row("td", cells));
  return div("scrolls", wrap("table", wrap("thead", row("th", header)), wrap("tbody", body)));
}

function definitionList(name, entries) {
  const pair = ([key, value]) => wrap("div", wrap("dt", key), wrap("dd", value));
  return entries.length > 0 && html("dl", { class: name }, entries.map(pair));
}

const textBlock = (text) => html("pre", { tabindex: 0 }, text);

/** A link if the ticket is a web address. Any other scheme could run code or open a local file. */
function ticket(text) {
  if (!/^https?:\/\/[^\s\\]+$/i.test(text)) return text;
  return html("a", { href: text, target: "_blank", rel: "noreferrer" }, text);
}

function goTo(id) {
  const section = document.getElementById(id);
  section?.scrollIntoView();
  section?.focus({ preventScroll: true });
}

/** A bar that leads to each of the page's sections. */
function navigation() {
  const link = (part) => button("", () => goTo(part.id), part.getAttribute("aria-label"));
  const parts = [...document.querySelectorAll(".part")];
  if (parts.length < 2) return null;
  return html("nav", { "aria-label": "Sections" }, div("column", parts.map(link)));
}
