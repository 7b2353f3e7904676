// What the reader has chosen. It lives in the address, and so outlasts a reload, Back and a link.

let state = {};

function followAddress() {
  state = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  render();
}

/** A null or empty value removes its key. A `minor` change, such as a keystroke, is no step for Back. */
function go(changes, { minor = false } = {}) {
  const entries = Object.entries({ ...state, ...changes }).filter(([, value]) => (value ?? "") !== "");
  const address = `#${new URLSearchParams(entries)}`;
  state = Object.fromEntries(entries.map(([key, value]) => [key, String(value)]));
  render();
  if (address !== location.hash) history[minor ? "replaceState" : "pushState"](null, "", address);
}

/** The part of the address that names a node. */
function addressOf(node) {
  const { view, tensor } = node.inside ?? node;
  return { node: tensor, inner: node.inside && node.name, in: view.side || null };
}

function choose(node, options) {
  go(addressOf(node), options);
}

/** For whatever opens a node: it is marked while that node is the chosen one. */
function opening(node) {
  return {
    "data-node": keyOf(node),
    "aria-current": node === chosen,
    click: () => choose(node),
  };
}

/** Whether some texts, together, have every word of the search. */
function matches(...texts) {
  if (!state.search) return true;
  const text = texts.join(" ").toLowerCase();
  return state.search.toLowerCase().split(/\s+/).every((word) => text.includes(word));
}

const nothingMatches = () => h("p", { class: "empty" }, "Nothing matches.");
