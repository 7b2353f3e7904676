// One node: why it is where it is, its error, the rules that it breaks, its cure and its neighbours.

const MAX_NEIGHBOURS = 3;
const RELATIVES_PER_PAGE = 8;
const ATTEMPTS_PER_PAGE = 8;

function inspector(node) {
  const placed = node.inside ?? node;
  const isHosted = placed.device === "host";
  const isPast = node.view !== node.view.subject.final;
  // On the host, a rule that would only slow the accelerator is beside the point.
  const isMoot = ({ verdict }) => isHosted && !isObstacle(verdict);
  const moot = node.breaches.filter(({ cause }) => isMoot(cause));
  const close = h("button", { class: "close", click: () => go({ node: null, inner: null }) }, "Close");
  return [
    h(
      "h3",
      {},
      node.op,
      isHosted && !isPast && h("span", { class: "badge host" }, "on the host"),
      !isMoot(node) && badge(node.verdict),
      isPast && h("span", { class: "hint" }, "as given"),
      close,
    ),
    h("code", { class: "full-name" }, node.name),
    isHosted && note("host", `Why it ${isPast ? "was" : "is"} on the host`, h("p", {}, hostReason(node))),
    node.layer && layerNote(node.layer),
    node.breaches.filter((breach) => !moot.includes(breach)).map(brokenRule),
    isPast ? lineage(node) : cure(node),
    attempts(placed),
    moot.length && h("details", {}, h("summary", {}, "If it ran on the accelerator"), moot.map(brokenRule)),
    facts({
      Graph: node.view.subject.views.length > 1 && node.view.label,
      Inside: node.inside && `a subgraph of ${placed.name}`,
      Placed: `stage ${placed.stage}, ${placed.engine}`,
      Time: node.time && `${duration(node.time)}, estimated`,
      Work: node.macs && counted(node.macs, "multiply-add"),
      Tensors: node.signature && h("code", {}, node.signature),
    }),
    neighbourhood(placed),
    !isPast && lineage(node),
  ];
}

function hostReason(node) {
  const reason = (node.inside ?? node).host_reason;
  const isRule = node.breaches.some(({ cause }) => isObstacle(cause.verdict) && cause.rule === reason);
  return isRule ? "The target refuses it, by the rule below." : reason;
}

function note(paint, title, ...content) {
  return h("div", { class: `note ${paint}` }, h("h4", {}, title), content);
}

function layerNote(layer) {
  const line = (name) => h("div", {}, breakable(name));
  return note(
    "own",
    ["Layer ", h("code", {}, layer.name)],
    facts({
      Precision: precisionOf(layer),
      Own: [h("b", {}, decibels(layer.own)), ", given exact inputs"],
      Accumulated: [h("b", {}, decibels(layer.accumulated)), ", with all before it"],
      Share: layer.share !== null && `${percent(layer.share)} of the outputs' error`,
      "To blame": layer.blame,
      "Made of": layer.nodes.length > 1 && paged(layer.nodes, MAX_NEIGHBOURS, line),
    }),
  );
}

function brokenRule({ cause, seen }) {
  const isWeb = /^https?:\/\//.test(cause.url); // A user's target file may give any address.
  const source = isWeb ? h("a", { href: cause.url, rel: "noreferrer" }, cause.source) : cause.source;
  return note(`broken ${cause.verdict}`, cause.rule, facts({ Seen: seen, Source: [source, `, ${cause.basis}`] }));
}

function rewriteList(names) {
  const item = (name) => h("li", {}, h("code", {}, name), " ", page.rewrites[name]);
  return h("ul", { class: "rewrites" }, names.map(item));
}

/** In a fit, what became of the node says more than a cure would. */
function cure(node) {
  const { view } = node;
  if (node.verdict === "ok" || view.subject.views.length > 1) return null;
  const rewrites = !node.inside && view.cures.get(node.name);
  if (rewrites?.length) return note("cure good", "Cure: fit applies", rewriteList(rewrites));
  if (view.is_open) return note("cure unknown", "Cure", h("p", {}, "Pin the shapes, to look for one."));
  return isObstacle(node.verdict) && note("cure host", "Cure", h("p", {}, "None known: fit leaves it to the host."));
}

/** The tree that --explain prints. */
function attempts({ name, view }) {
  const line = ([depth, spans]) =>
    h("div", { style: `margin-left:${depth}em` }, spans.map(([text, tone]) => h("span", { class: tone }, text)));
  const lines = view.subject.attempts.get(name);
  return lines && note("attempts host", "What fit tried", paged(lines, ATTEMPTS_PER_PAGE, line));
}

function card(node) {
  const attributes = { class: `node ${standingOf(node)}`, title: node.name, ...opening(node) };
  return h("button", attributes, h("b", {}, node.op), nameByItsEnd(node.name));
}

function neighbourhood(node) {
  const side = (positions, nobody) => {
    const nodes = positions.map((position) => node.view.nodes[position]);
    const shown = nodes.length > MAX_NEIGHBOURS ? MAX_NEIGHBOURS - 1 : MAX_NEIGHBOURS;
    const click = ({ currentTarget }) => {
      const all = paged(nodes, RELATIVES_PER_PAGE, card, h("div", { class: "cards" }));
      currentTarget.parentNode.replaceWith(all);
      all.children[shown].focus();
    };
    return [
      nodes.slice(0, shown).map(card),
      nodes.length > shown && h("button", { class: "node end", click }, `${grouped(nodes.length - shown)} more…`),
      !nodes.length && h("span", { class: "node end" }, nobody),
    ];
  };
  return flow([side(node.producers, "model input"), card(node), side(node.consumers, "model output")]);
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

function lineage(node) {
  const relatives = relativesOf(node);
  if (!relatives || node.inside) return null;
  const isFitted = node.view.side > 0;
  const made = isFitted ? [node] : relatives;
  const cures = isFitted ? [] : (node.view.cures.get(node.name) ?? []);
  const rewrites = new Set(cures.length ? cures : made.flatMap((each) => each.rewrites));
  const reasons = new Set(isFitted ? [] : made.map((each) => each.host_reason).filter(Boolean));
  const none = isFitted ? "Added by fit." : "Folded away, or merged into a neighbour.";
  return h(
    "div",
    { class: "lineage" },
    h("h4", {}, isFitted ? "Made from" : rewrites.size ? "Rewritten to" : "After fit"),
    relatives.length ? paged(relatives, RELATIVES_PER_PAGE, card, h("div", { class: "cards" })) : h("p", {}, none),
    [...reasons].map((reason) => h("p", {}, h("b", {}, "On the host: "), reason)),
    rewriteList([...rewrites]),
  );
}
