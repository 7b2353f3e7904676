// The causes, with search and filters.

const CAUSES_PER_PAGE = 40;
const NODES_PER_PAGE = 8;

function findingList(view, counterpart, choose) {
  const hidden = new Set();
  const list = h("div", { class: "causes" });
  const search = h("input", {
    type: "search",
    placeholder: "Search nodes, operators and rules",
    "aria-label": "Search nodes, operators and rules",
    input: refresh,
  });

  function filter(verdict) {
    const click = ({ currentTarget }) => {
      if (!hidden.delete(verdict)) hidden.add(verdict);
      currentTarget.setAttribute("aria-pressed", !hidden.has(verdict));
      refresh();
    };
    const attributes = { class: `badge ${verdict}`, "aria-pressed": true, click };
    const causes = view.causes.filter((cause) => cause.verdict === verdict);
    const nodes = new Set(causes.flatMap((cause) => cause.nodes.map(({ node }) => keyOf(node))));
    return h("button", attributes, `${verdict} ${grouped(nodes.size)}`);
  }

  function group(summary, nodes, open) {
    const rows = () =>
      paged(nodes, NODES_PER_PAGE, ({ node, op, seen }) =>
        h(
          "button",
          { class: "row", click: () => choose(view, node) },
          nameByItsEnd(node.name),
          h("span", {}, op, seen && seen !== op && ` · ${seen}`),
        ),
      );
    const element = h("details", { class: "cause", open: open ? "" : null });
    const click = () => element.open || choose(view, nodes[0].node);
    return fill(element, h("summary", { click }, summary), rows());
  }

  function causeGroup({ cause, nodes }, open) {
    const summary = [
      h("span", { class: "head" }, badge(cause.verdict), h("b", {}, cause.ops)),
      h("span", { class: "count" }, counted(nodes.length, "node")),
      h("span", { class: "rule" }, cause.rule),
      counterpart && !view.fitted && fate(nodes),
    ];
    return group(summary, nodes, open);
  }

  /** What `fit` made of some findings. */
  function fate(nodes) {
    const after = nodes.map(({ node }) => relativesOf(view, node, counterpart));
    const count = (test) => after.filter((made) => made.some(test)).length;
    const hosted = count((node) => node.device === "host" && node.verdict !== "ok");
    const flagged = count((node) => node.verdict !== "ok");
    const text = hosted ? `${grouped(hosted)} on the host` : flagged ? `${grouped(flagged)} left` : "cured";
    return h("b", { class: `fate ${flagged ? "caution" : "good"}` }, text);
  }

  function refresh() {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const matches = (...texts) => {
      const text = texts.join(" ").toLowerCase();
      return words.every((word) => text.includes(word));
    };
    const found = view.causes
      .filter((cause) => !hidden.has(cause.verdict))
      .map((cause) => ({
        cause,
        nodes: cause.nodes.filter((n) => matches(n.name, n.op, n.seen, cause.rule, cause.cures)),
      }))
      .filter(({ nodes }) => nodes.length);
    const passing = view.nodes
      .filter((node) => words.length && node.verdict === "ok" && matches(node.name, node.op))
      .map((node) => ({ node, op: node.op }));
    const others = [
      h("span", { class: "head" }, badge("ok"), h("b", {}, "Nodes without findings")),
      h("span", { class: "count" }, counted(passing.length, "node")),
    ];
    const nothing = words.length || hidden.size ? "Nothing matches." : "Every node passes.";
    fill(
      list,
      paged(found, CAUSES_PER_PAGE, (match) => causeGroup(match, match === found[0])),
      passing.length && group(others, passing, !found.length),
      !found.length && !passing.length && h("p", { class: "empty" }, nothing),
    );
  }

  refresh();
  const present = WORST_FIRST.filter((verdict) => view.causes.some((c) => c.verdict === verdict));
  return [h("div", { class: "tools" }, search, present.map(filter)), list];
}
