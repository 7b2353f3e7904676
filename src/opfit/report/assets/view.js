// A subject is one check, or one fit. It has a view of each graph: as given and, for a fit, after it.

const ENGINE_PAINTS = 4;
const openSubjects = new Map();

/** Each is parsed on first use. */
function openSubject(index) {
  if (!openSubjects.has(index)) {
    const subject = { ...embedded(`subject-${index}`), index };
    subject.views = subject.views.map((data, side) => indexed(data, side, subject));
    subject.final = subject.views.at(-1);
    subject.attempts = new Map(subject.tried.flatMap(([names, lines]) => names.map((n) => [n, lines])));
    subject.layers.forEach((layer, order) => {
      const members = layer.members.map((position) => subject.final.nodes[position]);
      Object.assign(layer, { order, node: members[0] });
      for (const node of members) node.layer = layer;
    });
    openSubjects.set(index, subject);
  }
  return openSubjects.get(index);
}

function indexed(data, side, subject) {
  const view = { ...data, side, subject, byTensor: new Map(), byName: new Map(), byOrigin: new Map() };
  view.nodes = data.nodes.map((row, position) => {
    const node = { view, position, consumers: [], breaches: [], time: 0 };
    data.columns.forEach((column, at) => (node[column] = row[at]));
    node.device = data.devices[node.stage];
    if (node.device === "host") node.host_reason ??= page.for_weights;
    return node;
  });
  for (const [position, engine, time] of data.times) Object.assign(view.nodes[position], { engine, time });
  for (const node of view.nodes) {
    node.engine = node.device === "host" ? "host" : (node.engine ?? subject.engines[0]);
    node.paint = paintOf(subject, node.engine);
    view.byTensor.set(node.tensor, node);
    if (!view.byName.has(node.name)) view.byName.set(node.name, node);
    for (const position of node.producers) view.nodes[position].consumers.push(node.position);
    for (const origin of node.origins) collect(view.byOrigin, origin, node);
  }
  // A node in a subgraph has no record, and stands where the node that holds it does.
  const flagged = data.findings.map(([position, op, inner]) => {
    const node = view.nodes[position];
    return inner ? { ...inner, op, view, inside: node, breaches: [] } : Object.assign(node, { op });
  });
  view.inner = flagged.filter((node) => node.inside);
  for (const cause of view.causes) {
    cause.breaches = cause.findings.map(([finding, seen]) => ({ cause, seen, node: flagged[finding] }));
    for (const breach of cause.breaches) breach.node.breaches.push(breach);
  }
  view.cures = new Map(Object.entries(data.cures));
  return view;
}

function paintOf({ engines }, engine) {
  return engines.includes(engine) ? `engine-${engines.indexOf(engine) % ENGINE_PAINTS}` : engine;
}

function keyOf(node) {
  return JSON.stringify(addressOf(node));
}

/** The node that an address names, in whichever subject: targets and variants share their tensors. */
function nodeAt(subject, address) {
  const view = subject.views[address.in ?? 0] ?? subject.final;
  const node = view.byTensor.get(address.node);
  return view.inner.find(({ inside, name }) => inside === node && name === address.inner) ?? node;
}

/** What a node became in `fit`, or what it was made from. Null in a check. */
function relativesOf(node) {
  const { view, name, origins } = node.inside ?? node;
  const other = view.subject.views[1 - view.side];
  if (!other) return null;
  if (!view.side) return other.byOrigin.get(name) ?? [];
  return origins.map((origin) => other.byName.get(origin)).filter(Boolean);
}

const severity = (verdict) => WORST_FIRST.length - WORST_FIRST.indexOf(verdict);
const isObstacle = (verdict) => verdict === "unsupported" || verdict === "wrong";
const standingOf = ({ device, verdict }) => (device === "host" && !isObstacle(verdict) ? "host" : verdict);

function collect(lists, key, item) {
  if (lists.has(key)) lists.get(key).push(item);
  else lists.set(key, [item]);
}
