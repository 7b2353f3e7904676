// One graph on one target, with the look-ups that the page needs. Each is parsed on first use.

const openViews = new Map();

function openView(index) {
  if (!openViews.has(index)) openViews.set(index, indexed(embedded(`view-${index}`), index));
  return openViews.get(index);
}

function indexed(data, index) {
  const nodes = data.nodes.map((row, position) => {
    const node = { position, consumers: [] };
    data.columns.forEach((column, at) => (node[column] = row[at]));
    node.device = data.devices[node.stage];
    return node;
  });
  const engines = [...new Set(nodes.map(engineOf))].filter((name) => name !== "host").sort();
  const byName = new Map();
  const byOrigin = new Map();
  for (const node of nodes) {
    const engine = engines.indexOf(engineOf(node));
    node.paint = engine < 0 ? "host" : `engine-${engine % 4}`;
    if (!byName.has(node.name)) byName.set(node.name, node);
    for (const position of node.producers) nodes[position].consumers.push(node.position);
    for (const origin of node.origins) collect(byOrigin, origin, node);
  }
  const breaches = new Map();
  for (const cause of data.causes) {
    cause.nodes = cause.nodes.map(([name, op, seen, inside, position]) => {
      const breach = { name, op, seen, inside, cause };
      const owner = nodes[position];
      breach.node = inside ? { name, op, inside: owner, verdict: cause.verdict } : owner;
      collect(breaches, keyOf(breach.node), breach);
      return breach;
    });
  }
  return { ...data, index, nodes, engines, byName, byOrigin, breaches };
}

function engineOf(node) {
  return node.device === "host" ? "host" : (node.engine ?? "accelerator");
}

/** A node in a subgraph has no record of its own, so its name stands for it. */
function keyOf(node) {
  return node.inside ? node.name : node;
}

function breachesOf(view, node) {
  return view.breaches.get(keyOf(node)) ?? [];
}

/** What a node became in `fit`, or what it was made from. */
function relativesOf(view, node, counterpart) {
  const { name, origins } = node.inside ?? node;
  if (!view.fitted) return counterpart.byOrigin.get(name) ?? [];
  return origins.map((origin) => counterpart.byName.get(origin)).filter(Boolean);
}

function collect(lists, key, item) {
  if (lists.has(key)) lists.get(key).push(item);
  else lists.set(key, [item]);
}
