// The model along its length. Nodes share columns, so drawing costs the same at any size.

const MAX_COLUMNS = 400;
const FEWEST_NODES = 4;
const LANES = { load: [0, 48], stage: [52, 20], engine: [76, 12], verdict: [92, 16] };
const LOADS = { time: "time", macs: "work" };
const MAP_HEIGHT = 108;

function modelMap(view) {
  const { nodes } = view;
  const key = `zoom${view.side || ""}`;
  const load = view.times.length ? "time" : "macs";
  const earlier = [];
  let [first, end] = [];
  let columns = [];
  let pressed = null;
  let followed = chosen;
  const picture = h("svg", { preserveAspectRatio: "none" });
  const [stageNames, marks, band] = ["stage-names", "marks", "band"].map((c) => h("div", { class: c }));
  const range = h("span", { class: "range" });
  const columnAt = (event) => columns[Math.floor(across(area, event) * columns.length)];
  const percentAt = (position) => (100 * (position - first)) / (end - first);
  const isInView = ({ position }) => position >= first && position < end;
  const markedNodes = () => (chosen.view === view ? [chosen.inside ?? chosen] : relativesOf(chosen));

  /** As many nodes as asked for and as there are, from as near to `start` as they can be. */
  function bounded(start, count) {
    const length = Math.min(Math.max(Math.round(count), FEWEST_NODES), nodes.length);
    const from = clamp(Math.round(start), 0, nodes.length - length);
    return [from, from + length];
  }

  function show(start, count, options) {
    const [from, to] = bounded(start, count);
    if (from === first && to === end) return;
    if (!options?.minor) earlier.push(state[key]);
    go({ [key]: to - from < nodes.length ? `${from}-${to}` : null }, options);
  }

  function zoom(factor) {
    const centre = markedNodes().find(isInView)?.position ?? (first + end) / 2;
    show(centre - (factor * (end - first)) / 2, factor * (end - first));
  }

  const pan = (direction) => show(first + (direction * (end - first)) / 2, end - first);

  function walk(direction) {
    const here = markedNodes().find(isInView)?.position ?? -1;
    const index = columns.findIndex((column) => here >= column.from && here < column.to);
    const next = index < 0 ? columns[0].chief : (columns[index + direction]?.chief ?? nodes[here + direction]);
    if (next) choose(next, { minor: true });
  }

  const controls = [
    ["‹", "Pan left", () => pan(-1), () => first > 0],
    ["›", "Pan right", () => pan(1), () => end < nodes.length],
    ["+", "Zoom in", () => zoom(1 / 2), () => end - first > FEWEST_NODES],
    ["−", "Zoom out", () => zoom(2), () => end - first < nodes.length],
    ["↶", "Step back", () => earlier.length && go({ [key]: earlier.pop() }), () => earlier.length > 0],
    ["All", "Show all", () => show(0, nodes.length), () => end - first < nodes.length],
  ].map(([text, title, click, isUseful]) => [h("button", { title, "aria-label": title, click }, text), isUseful]);

  const area = h(
    "div",
    {
      class: "area",
      tabindex: 0,
      role: "application",
      "aria-label": `${view.label}. The arrow keys go from node to node, and pan with Shift. Plus and minus zoom.`,
      keydown: onKeys({
        ArrowLeft: () => walk(-1),
        ArrowRight: () => walk(1),
        "Shift+ArrowLeft": () => pan(-1),
        "Shift+ArrowRight": () => pan(1),
        "+": () => zoom(1 / 2),
        "-": () => zoom(2),
        Home: () => choose(nodes[0]),
        End: () => choose(nodes.at(-1)),
      }),
      pointerdown: (event) => {
        pressed = { x: event.clientX, at: across(area, event), column: columnAt(event) };
        area.setPointerCapture(event.pointerId);
      },
      pointermove: (event) => {
        showTip(event, columnTip(columnAt(event), pointedAt(event)));
        if (!pressed) return;
        const [left, right] = [pressed.at, across(area, event)].sort((a, b) => a - b);
        band.style.cssText = `left:${100 * left}%;width:${100 * (right - left)}%`;
      },
      pointerup: (event) => {
        if (!pressed) return;
        const [a, b] = [pressed.column, columnAt(event)].sort((p, q) => p.from - q.from);
        if (Math.abs(event.clientX - pressed.x) < 5) choose(pointedAt(event));
        else show(a.from, b.to - a.from);
        pressed = null;
        band.style.cssText = "";
      },
      pointerleave: hideTip,
    },
    picture,
    stageNames,
    marks,
    band,
  );

  function pointedAt(event) {
    const { heaviest, chief } = columnAt(event);
    return event.clientY - area.getBoundingClientRect().top < LANES.stage[0] && heaviest[load] ? heaviest : chief;
  }

  function stageName({ stage, device, from, to }) {
    const width = percentAt(to) - percentAt(from);
    const label = width > 18 ? `${stage} · ${device}` : `${stage}`;
    const style = `left:${percentAt(from)}%;width:${width}%`;
    return width > 2.5 * `${stage}`.length && h("span", { class: device, style }, label);
  }

  function draw() {
    const shown = nodes.slice(first, end);
    columns = intoColumns(shown, load);
    // Whole, the maps before and after a fit have one scale.
    const alike = view.subject.views.filter((other) => other !== view && shown.length === nodes.length);
    const scaled = [columns, ...alike.map((other) => intoColumns(other.nodes, load))].flat();
    const most = greatest(scaled, (column) => column.load).load;
    picture.setAttribute("viewBox", `0 0 ${columns.length} ${MAP_HEIGHT}`);
    fill(picture, lanePaths(columns, most));
    fill(stageNames, stageRuns(shown).map(stageName));
    const all = counted(nodes.length, "node");
    fill(range, shown.length === nodes.length ? all : `${grouped(first + 1)} to ${grouped(end)} of ${all}`);
  }

  function refresh() {
    const [, from = 0, to = nodes.length] = /^(\d+)-(\d+)$/.exec(state[key]) ?? [];
    const wanted = bounded(+from, to - from);
    if (wanted[0] !== first || wanted[1] !== end) {
      [first, end] = wanted;
      draw();
    }
    const marked = markedNodes();
    const places = new Set(marked.filter(isInView).map((node) => percentAt(node.position + 0.5).toFixed(1)));
    marks.classList.toggle("chosen", chosen.view === view);
    fill(marks, [...places].map((place) => h("i", { style: `left:${place}%` })));
    // Not `disabled`, which would take the keyboard's focus away.
    for (const [button, isUseful] of controls) button.setAttribute("aria-disabled", !isUseful());
    const isLost = chosen !== followed && marked.length && !places.size;
    followed = chosen;
    if (isLost) queueMicrotask(() => show(marked[0].position - (end - first) / 2, end - first, { minor: true }));
  }

  const laneName = ([name, [top, height]]) =>
    h("span", { style: `top:${top}px;line-height:${height}px` }, name === "load" ? LOADS[load] : name);
  const zooming = h("span", { class: "zoom" }, controls.map(([button]) => button));
  const element = h(
    "figure",
    { class: "map" },
    h("figcaption", {}, h("b", {}, view.label), range, legend(view), zooming),
    h("div", { class: "lanes" }, Object.entries(LANES).map(laneName)),
    area,
  );
  return { element, refresh };
}

/** A column is represented by its worst node, a host's before any, or among equals by the heaviest. */
function intoColumns(nodes, load) {
  const count = Math.min(nodes.length, MAX_COLUMNS);
  const edge = (column) => Math.floor((column * nodes.length) / count);
  const rank = (node) => severity(node.verdict) + (node.device === "host") * WORST_FIRST.length;
  return Array.from({ length: count }, (_, column) => {
    const members = nodes.slice(edge(column), edge(column + 1));
    const heaviest = greatest(members, (node) => node[load]);
    const chief = greatest([heaviest, ...members], rank);
    return {
      from: members[0].position,
      to: members.at(-1).position + 1,
      load: sum(members, (node) => node[load]),
      heaviest,
      chief,
      likeChief: members.filter((node) => node.verdict === chief.verdict).length / members.length,
    };
  });
}

function lanePaths(columns, most) {
  const outlines = new Map();
  const gap = columns.length > 200 ? 0 : 0.08;
  const add = (paint, x, [top, height], inset = 0) =>
    collect(outlines, paint, `M${x + inset} ${top}h${1 - 2 * inset}v${height}h${2 * inset - 1}z`);
  const [, tallest] = LANES.load;
  columns.forEach(({ load, heaviest, chief, likeChief }, x) => {
    const height = Math.max((load / most) * tallest, 1);
    if (load) add(heaviest.paint, x, [tallest - height, height], gap);
    add(`stage-${chief.device}`, x, LANES.stage);
    add(chief.paint, x, LANES.engine, gap);
    // Part of the lane, where only some nodes have the verdict; but never too little to see.
    const [top, lane] = LANES.verdict;
    const part = lane * Math.max(likeChief, 0.4);
    add("ok", x, [top, lane - part], gap);
    add(chief.verdict, x, [top + lane - part, part], gap);
  });
  return [...outlines].map(([paint, parts]) => h("path", { class: paint, d: parts.join("") }));
}

function stageRuns(nodes) {
  const runs = [];
  for (const { stage, device, position } of nodes) {
    if (runs.at(-1)?.stage !== stage) runs.push({ stage, device, from: position });
    runs.at(-1).to = position + 1;
  }
  return runs;
}

function columnTip({ from, to }, node) {
  return [
    h("div", {}, h("b", {}, node.op), " ", badge(standingOf(node))),
    h("code", {}, node.name),
    h("div", {}, `Stage ${node.stage}, ${node.engine}`, node.time && `, ${duration(node.time)}`),
    h("div", {}, node.host_reason),
    to - from > 1 && h("div", {}, `One of ${counted(to - from, "node")} here`),
  ];
}

function legend({ nodes, subject }) {
  const [engines, verdicts] = ["engine", "verdict"].map((key) => new Set(nodes.map((node) => node[key])));
  return h(
    "span",
    { class: "legend" },
    [...subject.engines, "host"].map((name) => engines.has(name) && swatch(paintOf(subject, name), name)),
    WORST_FIRST.map((name) => verdicts.has(name) && swatch(name, name)),
  );
}
