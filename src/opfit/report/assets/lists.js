// The two kinds of list: nodes in groups that fold, and tables that sort.

const NODES_PER_PAGE = 6;
const ROWS_PER_PAGE = 10;

/** `entries` are nodes, each with a remark. Opening the group shows the first of them. */
function group({ head, count, text, aside }, entries, open) {
  const row = ({ node, remark }) =>
    h("button", { class: "row", ...opening(node) }, nameByItsEnd(node.name), h("span", {}, remark));
  const element = h("details", { class: "group", open: open ? "" : null });
  const click = () => element.open || choose(entries[0].node);
  const summary = [
    h("span", { class: "head" }, head),
    h("span", { class: "count" }, count ?? counted(entries.length, "node")),
    h("span", { class: "rule" }, text),
    aside,
  ];
  return fill(element, h("summary", { click }, summary), paged(entries, NODES_PER_PAGE, row));
}

/** The operators of some nodes, the commonest first. */
function operatorsOf(entries) {
  const byOp = new Map();
  for (const { node } of entries) collect(byOp, node.op, node);
  return [...byOp].sort(([, a], [, b]) => b.length - a.length).map(([op]) => op).join(", ");
}

/**
 * A column has a `title`, a `value` to sort by, and perhaps a `cell` to show in its place, `right`
 * for numbers and `down` to start with the largest. A row has the `node` that it opens. The order
 * is kept in the address under `key`, as a title, with a minus to reverse it.
 */
function sortedTable(key, columns, rows, first) {
  const named = columns.find(({ title }) => title === state[key]?.replace(/^-/, ""));
  const by = named ?? first;
  const isReversed = Boolean(named) && state[key].startsWith("-");
  const sign = isReversed === Boolean(by.down) ? 1 : -1;
  const values = new Map(rows.map((row) => [row, by.value(row)]));
  const order = (a, b) => sign * ((values.get(a) > values.get(b)) - (values.get(a) < values.get(b)));
  const head = (column) => {
    const click = () => go({ [key]: (column === by && !isReversed ? "-" : "") + column.title });
    const sorted = column !== by ? null : sign > 0 ? "ascending" : "descending";
    const button = h("button", { click, "data-focus": column.title }, column.title);
    return h("th", { "aria-sort": sorted, class: column.right ? "right" : null }, button);
  };
  const cell = (row) => (column) =>
    h("td", { class: column.right ? "right" : (column.class ?? null) }, (column.cell ?? column.value)(row));
  const line = (row) => h("tr", row.node ? opening(row.node) : {}, columns.map(cell(row)));
  const body = h("tbody");
  const table = h("table", { class: "sorted" }, h("thead", {}, h("tr", {}, columns.map(head))), body);
  if (!rows.length) return nothingMatches();
  return paged(rows.toSorted(order), ROWS_PER_PAGE, line, body, h("div", { class: "scroll" }, table));
}

/** The row takes the click. The button is there for the keyboard. */
const NAME_COLUMN = {
  title: "Layer",
  class: "name",
  value: (row) => row.name,
  cell: (row) => h("button", {}, breakable(row.name)),
};
