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
const grouped = (number) => number.toLocaleString("en", { maximumFractionDigits: 6 });
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
const badge = (verdict) => h("span", { class: `badge ${verdict}` }, verdict);
const nameByItsEnd = (name) => h("code", { class: "tail" }, h("bdi", { dir: "ltr" }, name));
const breakable = (name) => h("code", {}, name.split(/(?<=\/)/).map((part) => [part, h("wbr")]));
const section = (id) => byId(id).closest("section");
const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const greatest = (items, of) => items.reduce((a, b) => (of(b) > of(a) ? b : a), items[0]);
const clamp = (number, low, high) => Math.max(Math.min(number, high), low);
const percent = (share) => (share > 0 && share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);
const swatch = (paint, label) => h("span", { class: "key" }, h("i", { class: paint }), label);

/** As `units.duration` has it. */
function duration(milliseconds) {
  const two = (amount) => grouped(Number(amount.toPrecision(2)));
  const rounded = Number(milliseconds.toPrecision(2));
  if (rounded < 0.1) return `${two(rounded * 1000)} µs`;
  return rounded < 1000 ? `${two(rounded)} ms` : `${two(rounded / 1000)} s`;
}

/** Parts of a length, each a paint and an amount. `longest` fills the bar. */
function bar(parts, longest) {
  const part = ([paint, amount]) => h("i", { class: paint, style: `width:${(100 * amount) / longest}%` });
  return h("span", { class: "bar" }, parts.map(part));
}

function facts(entries) {
  const given = Object.entries(entries).filter(([, value]) => value);
  return h("dl", {}, given.map(([label, value]) => [h("dt", {}, label), h("dd", {}, value)]));
}

/** Calls the function that `actions` has for a key, in place of what the browser would do. */
function onKeys(actions) {
  return (event) => {
    const action = actions[(event.shiftKey && event.key.length > 1 ? "Shift+" : "") + event.key];
    if (!action || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  };
}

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
  return clamp((event.clientX - box.left) / box.width, 0, 0.99999);
}

/** The first items, with a button that shows more, in ever larger steps. */
function paged(items, pageSize, render, list = h("div", { class: "paged" }), holder = list) {
  const extend = (from) => {
    const end = 3 * from + pageSize;
    const rest = items.length - end;
    const added = items.slice(from, end).map(render);
    const click = ({ currentTarget }) => {
      currentTarget.remove();
      const [first] = extend(end);
      (first.querySelector("summary, button") ?? first).focus({ preventScroll: true });
    };
    list.append(...added);
    if (rest > 0) holder.append(h("button", { class: "more", click }, `${grouped(rest)} more…`));
    return added;
  };
  extend(0);
  return holder;
}
