// Building and placing elements. A string only ever becomes a text node.

const SVG = "http://www.w3.org/2000/svg";

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}

export const element = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
export const shape = (tag, attributes, ...children) => filled(document.createElementNS(SVG, tag), attributes, children);

// Isolated, so that right-to-left text cannot rearrange what stands beside it.
export const name = (text) => element("bdi", {}, text);
export const empty = (...words) => element("p", { class: "empty" }, ...words);

// Only what differs is replaced, so a selection survives, and a screen reader does not repeat a notice.
export function show(parent, ...nodes) {
  const wanted = nodes.flat().filter(Boolean);
  wanted.forEach((node, at) => {
    const old = parent.childNodes[at];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old instanceof HTMLElement && old.cloneNode().isEqualNode(node.cloneNode())) show(old, ...node.childNodes);
    else old.replaceWith(node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

// Each column is its heading, its class, and the cell for a row.
export function table(rows, ...wanted) {
  const columns = wanted.filter(Boolean);
  const heading = ([label, kind]) => element("th", { class: kind, scope: "col" }, label);
  const cells = (row) => columns.map(([label, kind, cell]) => element("td", { class: kind, "data-label": label }, cell(row)));
  return element("table", {},
    element("thead", {}, element("tr", {}, columns.map(heading))),
    element("tbody", {}, rows.map((row) => element("tr", {}, cells(row)))));
}

export function bar(part, whole, label) {
  const percent = Math.max(0, Math.min(100, whole ? Math.floor((100 * part) / whole) : 0));
  const fill = element("span", {});
  fill.style.width = `${percent}%`;
  return element("span", { class: "bar", role: "progressbar", "aria-label": label, "aria-valuenow": percent }, fill);
}
