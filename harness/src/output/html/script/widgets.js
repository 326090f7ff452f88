// The small parts that the report's sections share.

const NO_ROOM = "Omitted to limit the size of this page.";
const COPIED_MILLISECONDS = 2000;

function icon(status, shape = STATUSES[status].icon) {
  const attributes = { class: `icon ${status}`, "aria-hidden": true };
  return svg("svg", attributes, svg("use", { href: `#icon-${shape}` }));
}

const badge = (status) => span(`badge ${status}`, icon(status), STATUSES[status].label);

/** Icons without visible text, which `label` describes. */
const labelled = (name, label, ...children) =>
  html("span", { class: name, role: "img", "aria-label": label, title: label }, children);
const statusIcon = (status) => labelled("lone", STATUSES[status].label, icon(status));

const testButton = (name, test, ...children) => button(name, () => openTest(test), children);

function proportions(counts) {
  const part = ([status, count]) => html("span", { class: status, style: { flexGrow: count } });
  return html("span", { class: "proportions", "aria-hidden": true }, counts.map(part));
}

const remarkView = (index) => html("p", { class: "remark" }, data.messages[index] ?? NO_ROOM);

/** A command, under a label that says what it does. */
function copyable(label, command) {
  const code = wrap("code", command);
  const copy = fill(button("plain", onclick, "Copy"), { "aria-live": "polite" }, []);
  let reset;
  async function onclick() {
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(command);
      copy.textContent = "Copied";
    } catch {
      copy.textContent = "Selected";
    }
    clearTimeout(reset);
    reset = setTimeout(() => (copy.textContent = "Copy"), COPIED_MILLISECONDS);
  }
  return figure(label, div("command", code, copy));
}
