// Makes the page's elements. Strings become text nodes, and are never read as markup.

const byId = (id) => document.getElementById(id);
const SVG = byId("drawing").content.firstChild.namespaceURI;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (name === "colour") node.style.setProperty("--colour", value);
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

/** An attribute that is a function listens for the event of that name. */
const element = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const shape = (tag, attributes = {}, ...children) => filled(document.createElementNS(SVG, tag), attributes, children);

const swatch = (colour) => element("span", { class: "swatch", colour });
const option = (value, label) => element("option", { value }, label);
const grouped = (count) => count.toLocaleString("en-US");

/** Text that wraps between its parts, and so not inside a number. */
const breakable = (name) => name.split(/(?<=[,/])/).map((part) => element("span", { class: "part" }, part));

function formatted(value, digits = 4) {
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-4)) return Number(value.toPrecision(digits)).toExponential();
  return size >= 1e4 ? grouped(Math.round(value)) : String(Number(value.toPrecision(digits)));
}

/** Beside the pointer, on the side that has room. */
function showTooltip(event, ...rows) {
  const tooltip = byId("tooltip");
  tooltip.replaceChildren(...rows);
  tooltip.hidden = false;
  const beside = (at, size, room) => Math.max(0, at + 16 + size > room ? at - 16 - size : at + 16);
  tooltip.style.left = "0";
  tooltip.style.left = `${beside(event.clientX, tooltip.offsetWidth, document.documentElement.clientWidth)}px`;
  tooltip.style.top = `${beside(event.clientY, tooltip.offsetHeight, innerHeight)}px`;
}

function hideTooltip() {
  byId("tooltip").hidden = true;
}
