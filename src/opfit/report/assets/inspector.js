// One node: its neighbours, the rules that it breaks, and what it became or came from.

const MAX_NEIGHBOURS = 3;
const RELATIVES_PER_PAGE = 12;

/** `counterpart` is the same model on the other side of `fit`, if there is one. */
function inspector(view, node, counterpart, choose) {
  const placed = node.inside ?? node;
  const at = (positions) => positions.map((position) => view.nodes[position]);
  const card = (owner, other, chosen = false) =>
    h(
      "button",
      {
        class: `node ${other.verdict}${chosen ? " chosen" : ""}`,
        title: other.name,
        click: () => choose(owner, other),
      },
      h("b", {}, other.op),
      nameByItsEnd(other.name),
    );
  const neighbours = (nodes, nobody) => {
    const rest = nodes.length - MAX_NEIGHBOURS;
    return [
      nodes.slice(0, MAX_NEIGHBOURS).map((other) => card(view, other)),
      rest > 0 && h("span", { class: "node end" }, `${grouped(rest)} more`),
      !nodes.length && h("span", { class: "node end" }, nobody),
    ];
  };
  const relatives = counterpart && !node.inside && relativesOf(view, node, counterpart);
  return [
    h("h3", {}, node.op, " ", badge(node.verdict)),
    h("code", { class: "full-name" }, node.name),
    flow([
      neighbours(at(placed.producers), "model input"),
      card(view, placed, true),
      neighbours(at(placed.consumers), "model output"),
    ]),
    facts({
      Inside: node.inside && `a subgraph of ${placed.name}`,
      Tensors: node.signature && h("code", {}, node.signature),
      Placed: `stage ${placed.stage}, ${engineOf(placed)}`,
      Work: node.macs && counted(node.macs, "multiply-add"),
    }),
    breachesOf(view, node).map(brokenRule),
    relatives && lineage(view, node, relatives, (other) => card(counterpart, other)),
  ];
}

/** Rows of cards, with a curve from the middle row's one card to each of the others. */
function flow(rows) {
  const [above, middle, below] = rows.map((row) => h("div", { class: "tier" }, row));
  const curves = ({ children: { length } }, downward) => {
    const paths = Array.from({ length }, (_, index) => {
      const x = (100 * (index + 0.5)) / length;
      const [from, to] = downward ? [50, x] : [x, 50];
      return h("path", { d: `M${from} 0C${from} 6 ${to} 4 ${to} 10` });
    });
    return h("svg", { viewBox: "0 0 100 10", preserveAspectRatio: "none" }, paths);
  };
  return h("div", { class: "flow" }, above, curves(above, false), middle, curves(below, true), below);
}

function facts(entries) {
  const given = Object.entries(entries).filter(([, value]) => value);
  return h("dl", {}, given.map(([label, value]) => [h("dt", {}, label), h("dd", {}, value)]));
}

function brokenRule({ cause, seen }) {
  const isWeb = /^https?:\/\//.test(cause.url); // A user's target file may give any address.
  const source = isWeb ? h("a", { href: cause.url, rel: "noreferrer" }, cause.source) : cause.source;
  return h(
    "div",
    { class: `broken ${cause.verdict}` },
    h("p", {}, cause.rule),
    facts({ Seen: seen, Cure: cause.cures, Basis: cause.basis, Source: source }),
  );
}

function lineage(view, node, relatives, card) {
  const rewrites = new Set((view.fitted ? [node] : relatives).flatMap((made) => made.rewrites));
  const title = view.fitted ? "Made from" : rewrites.size ? "Rewritten to" : "After fit";
  const none = view.fitted ? "Added by fit." : "Folded away, or merged into a neighbour.";
  return h(
    "div",
    { class: "lineage" },
    h("h4", {}, title),
    relatives.length ? paged(relatives, RELATIVES_PER_PAGE, card) : h("p", {}, none),
    facts({ Rewrites: [...rewrites].join(", ") }),
  );
}
