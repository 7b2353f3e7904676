// Making elements. Strings only ever become text nodes, so a name from a model stays text.

const SVG_TAGS = new Set(["svg", "path", "line", "circle", "text", "rect", "g"]);
const WORST_FIRST = ["unsupported", "wrong", "unknown", "risky", "slow", "ok"];

function h(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== null) element.setAttribute(name, value);
  }
  return fill(element, children);
}

/** Replace the children. Arrays are flattened, and whatever is falsy is left out. */
function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

const byId = (id) => document.getElementById(id);
const embedded = (id) => JSON.parse(byId(id).textContent);
const grouped = (number) => number.toLocaleString("en");
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
const badge = (verdict) => h("span", { class: `badge ${verdict}` }, verdict);
const nameByItsEnd = (name) => h("code", { class: "tail" }, h("bdi", { dir: "ltr" }, name));
const swatch = (paint, label) => h("span", { class: "key" }, h("i", { class: paint }), label);

function showTip(event, ...content) {
  const tip = fill(byId("tip"), content);
  tip.hidden = false;
  const left = Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20);
  tip.style.transform = `translate(${Math.max(left, 4)}px, ${event.clientY + 18}px)`;
}

function hideTip() {
  byId("tip").hidden = true;
}

/** How far across an element the pointer is, from 0 to just under 1. */
function across(element, event) {
  const box = element.getBoundingClientRect();
  return Math.min(Math.max((event.clientX - box.left) / box.width, 0), 0.99999);
}

/** The first items, with a button that shows more, in ever larger steps. */
function paged(items, pageSize, render) {
  const list = h("div", { class: "paged" });
  const extend = (from) => {
    const end = 3 * from + pageSize;
    const rest = items.length - end;
    const click = (event) => {
      event.currentTarget.remove();
      extend(end);
    };
    list.append(...items.slice(from, end).map(render));
    if (rest > 0) list.append(h("button", { class: "more", click }, `${grouped(rest)} more…`));
  };
  extend(0);
  return list;
}
