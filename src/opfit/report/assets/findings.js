// The rules that nodes break, and the reasons for which nodes are on the host.

const GROUPS_PER_PAGE = 6;

function findingList(view) {
  const only = state.only in view.verdicts ? state.only : null;
  const isShown = ({ node, seen, cause }) =>
    (!only || node.verdict === only) &&
    matches(node.name, node.op, seen, cause.rule, view.cures.get(node.name) ?? "");
  const found = view.causes
    .filter((cause) => !only || cause.verdict === only)
    .map((cause) => cause.breaches.filter(isShown))
    .filter((breaches) => breaches.length);
  const passing = view.nodes
    .filter((node) => state.search && !only && node.verdict === "ok" && matches(node.name, node.op))
    .map((node) => ({ node, remark: node.op }));
  const others = { head: [badge("ok"), h("b", {}, "Nodes without findings")] };
  const none = state.search ? nothingMatches() : h("p", { class: "empty" }, "Every node passes.");
  return [
    view.causes.length && verdictFilter(view, only),
    paged(found, GROUPS_PER_PAGE, (breaches) => causeGroup(breaches, breaches === found[0])),
    passing.length && group(others, passing, !found.length),
    !found.length && !passing.length && none,
  ];
}

/** It counts each node once, by its own verdict, as the headline does. */
function verdictFilter({ verdicts, subject, label }, only) {
  const option = (verdict, text) =>
    h(
      "label",
      {},
      h("input", {
        type: "radio",
        name: "only",
        "data-focus": verdict ?? "all",
        checked: verdict === only ? "" : null,
        change: () => go({ only: verdict }),
      }),
      text,
    );
  const flagged = Object.entries(verdicts).filter(([verdict]) => verdict !== "ok");
  const options = flagged.map(([verdict, count]) => option(verdict, `${grouped(count)} ${verdict}`));
  const title = subject.views.length > 1 ? `${label}, show` : "Show";
  return h("div", { class: "filter", role: "radiogroup", "aria-label": title }, title, option(null, "all"), options);
}

function causeGroup(breaches, open) {
  const [{ cause }] = breaches;
  const remark = ({ op }, seen) => (seen && seen !== op ? `${op} · ${seen}` : op);
  const entries = breaches.map(({ node, seen }) => ({ node, remark: remark(node, seen) }));
  const worse = entries.filter(({ node }) => node.verdict !== cause.verdict).length;
  const summary = {
    head: [badge(cause.verdict), h("b", {}, operatorsOf(entries))],
    count: counted(entries.length, "node") + (worse ? `, ${grouped(worse)} of them worse` : ""),
    text: cause.rule,
    aside: fate(breaches),
  };
  return group(summary, entries, open);
}

/** How many of a cause's nodes `fit` has cured. Nothing in a check, or after the fit. */
function fate(breaches) {
  const [{ node: { view }, cause }] = breaches;
  if (view === view.subject.final) return null;
  const isWell = (made) => made.device !== "host" && severity(made.verdict) < severity(cause.verdict);
  const cured = breaches.filter(({ node }) => relativesOf(node).every(isWell)).length;
  if (cured === breaches.length) return h("b", { class: "fate good" }, "cured");
  return h("b", { class: "fate caution" }, cured ? `${grouped(cured)} cured` : "not cured");
}

/** The reason that keeps the most work off the accelerator comes first. */
function hostList(view) {
  const byReason = new Map();
  for (const node of view.nodes) {
    if (node.device === "host" && matches(node.name, node.op, node.host_reason)) {
      collect(byReason, node.host_reason, { node, remark: `${node.op} · stage ${node.stage}` });
    }
  }
  const whole = sum(view.nodes, (node) => node.macs);
  const groups = [...byReason]
    .map(([reason, entries]) => ({ reason, entries, macs: sum(entries, ({ node }) => node.macs) }))
    .sort((a, b) => b.macs - a.macs || b.entries.length - a.entries.length);
  const listed = ({ reason, entries, macs }) => {
    const work = `${percent(macs / whole)} of the work`;
    const aside = view.is_counted && macs && h("b", { class: "fate caution" }, work);
    const summary = { head: h("b", {}, reason), text: operatorsOf(entries), aside };
    return group(summary, entries, groups.length === 1);
  };
  return groups.length ? paged(groups, GROUPS_PER_PAGE, listed) : nothingMatches();
}

/** A stage opens its first node. */
function stageTable(view) {
  const firsts = new Map(view.nodes.toReversed().map((node) => [node.stage, node]));
  const [header, ...rows] = view.stages;
  const right = (column) => ({ class: column ? "right" : null });
  const line = ([name, ...figures], stage) =>
    h(
      "tr",
      firsts.has(stage) ? opening(firsts.get(stage)) : {},
      h("td", {}, h("button", {}, name)),
      figures.map((figure) => h("td", right(true), figure)),
    );
  const body = h("tbody");
  const head = h("thead", {}, h("tr", {}, header.map((title, column) => h("th", right(column), title))));
  const numbered = rows.map((cells, stage) => [cells, stage]);
  const holder = h("div", { class: "scroll" }, h("table", {}, head, body));
  return paged(numbered, ROWS_PER_PAGE, (row) => line(...row), body, holder);
}
