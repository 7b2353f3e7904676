// The estimated time of each layer. All that `fit` made of one node counts as that node's.

function timeTable(subject) {
  const { views } = subject;
  const byName = new Map();
  for (const view of views) {
    for (const node of view.nodes) if (node.time) collect(byName, node.name, node);
  }
  const rows = [...byName].map(([name, nodes]) => {
    const sides = views.map((view) => nodes.filter((node) => node.view === view));
    const node = greatest(sides.findLast((side) => side.length), (each) => each.time);
    const engines = [...new Set(sides.map((side) => greatest(side, (each) => each.time)?.engine))];
    const op = views[0].byName.get(name)?.op ?? node.op;
    const times = sides.map((side) => sum(side, (each) => each.time));
    return { name, node, op, sides, times, engines: engines.filter(Boolean).join(" → ") };
  });
  const longest = rows.reduce((most, { times }) => Math.max(most, ...times), 0);
  const timeColumn = (view) => ({
    title: views.length > 1 ? view.label : "Estimate",
    class: "measured",
    down: true,
    value: ({ times }) => times[view.side],
    cell: ({ times, sides }) => [
      h("span", {}, times[view.side] ? duration(times[view.side]) : "–"),
      bar(sides[view.side].map((node) => [node.paint, node.time]), longest),
    ],
  });
  const columns = [
    NAME_COLUMN,
    { title: "Operator", value: (row) => row.op },
    { title: "Engine", value: (row) => row.engines },
    ...views.map(timeColumn),
  ];
  const shown = rows.filter((row) => matches(row.name, row.op, row.engines));
  return rows.length && sortedTable("times", columns, shown, columns.at(-1));
}
