// The model along its length. Nodes share columns, so drawing costs the same at any size.

const MAX_COLUMNS = 480;
const LANES = { work: [0, 64], stage: [68, 20], engine: [92, 10], verdict: [106, 18] };
const MAP_HEIGHT = 124;

function modelMap(view, choose) {
  const { nodes } = view;
  let [first, end] = [0, nodes.length];
  let columns = [];
  let pressed = null;
  let marked = [];
  const picture = h("svg", { preserveAspectRatio: "none", role: "img", "aria-label": view.label });
  const [stageNames, marks, band] = ["stage-names", "marks", "band"].map((c) => h("div", { class: c }));
  const range = h("span", { class: "range" });
  const reset = h("button", { class: "link", click: () => draw(0, nodes.length) }, "Show all");
  const area = h("div", { class: "area" }, picture, stageNames, marks, band);
  const columnAt = (event) => columns[Math.floor(across(area, event) * columns.length)];
  const percentAt = (position) => (100 * (position - first)) / (end - first);

  function draw(from, to) {
    [first, end] = [from, to];
    columns = intoColumns(nodes.slice(first, end));
    picture.setAttribute("viewBox", `0 0 ${columns.length} ${MAP_HEIGHT}`);
    fill(picture, lanePaths(columns));
    fill(stageNames, stageRuns(nodes.slice(first, end)).map(stageName));
    reset.hidden = end - first === nodes.length;
    const all = counted(nodes.length, "node");
    fill(range, reset.hidden ? all : `${grouped(first + 1)} to ${grouped(end)} of ${all}`);
    mark(marked);
  }

  function stageName({ stage, device, from, to }) {
    const width = percentAt(to) - percentAt(from);
    const label = width > 11 ? `${stage} · ${device}` : `${stage}`;
    const style = `left:${percentAt(from)}%;width:${width}%`;
    return width > 2.5 && h("span", { class: device, style }, label);
  }

  function mark(chosen) {
    marked = chosen;
    const shown = chosen.filter((node) => node.position >= first && node.position < end);
    const places = new Set(shown.map((node) => percentAt(node.position + 0.5).toFixed(1)));
    fill(marks, [...places].map((place) => h("i", { style: `left:${place}%` })));
  }

  area.addEventListener("pointerdown", (event) => {
    pressed = { x: event.clientX, at: across(area, event), column: columnAt(event) };
    area.setPointerCapture(event.pointerId);
  });
  area.addEventListener("pointermove", (event) => {
    showTip(event, columnTip(columnAt(event)));
    if (!pressed) return;
    const [left, right] = [pressed.at, across(area, event)].sort((a, b) => a - b);
    band.style.cssText = `left:${100 * left}%;width:${100 * (right - left)}%`;
  });
  area.addEventListener("pointerup", (event) => {
    if (!pressed) return;
    const [a, b] = [pressed.column, columnAt(event)];
    if (Math.abs(event.clientX - pressed.x) < 5) choose(view, b.chief);
    else draw(Math.min(a.from, b.from), Math.max(a.to, b.to));
    pressed = null;
    band.style.cssText = "";
  });
  area.addEventListener("pointerleave", hideTip);

  draw(0, nodes.length);
  const laneName = ([name, [top, height]]) =>
    h("span", { style: `top:${top}px;line-height:${height}px` }, name);
  const element = h(
    "figure",
    { class: "map" },
    h("figcaption", {}, h("b", {}, view.label), range, reset, legend(view)),
    h("div", { class: "lanes" }, Object.entries(LANES).map(laneName)),
    area,
  );
  return { element, mark, view };
}

/** Each column is represented by its worst node, or among equals by the one with the most work. */
function intoColumns(nodes) {
  const count = Math.min(nodes.length, MAX_COLUMNS);
  const edge = (column) => Math.floor((column * nodes.length) / count);
  const rank = (node) => WORST_FIRST.indexOf(node.verdict);
  return Array.from({ length: count }, (_, column) => {
    const members = nodes.slice(edge(column), edge(column + 1));
    const heaviest = members.reduce((a, b) => (b.macs > a.macs ? b : a));
    const chief = members.reduce((a, b) => (rank(b) < rank(a) ? b : a), heaviest);
    return {
      from: members[0].position,
      to: members.at(-1).position + 1,
      macs: members.reduce((sum, node) => sum + node.macs, 0),
      heaviest,
      chief,
      likeChief: members.filter((node) => node.verdict === chief.verdict).length / members.length,
      // One host node in a long accelerator run is what the reader is looking for.
      device: members.some((node) => node.device === "host") ? "host" : "accelerator",
    };
  });
}

function lanePaths(columns) {
  const outlines = new Map();
  const gap = columns.length > 200 ? 0 : 0.08;
  const add = (paint, x, [top, height], inset = 0) =>
    collect(outlines, paint, `M${x + inset} ${top}h${1 - 2 * inset}v${height}h${2 * inset - 1}z`);
  const most = Math.max(...columns.map((column) => column.macs));
  const [, tallest] = LANES.work;
  columns.forEach(({ macs, heaviest, chief, likeChief, device }, x) => {
    const height = Math.max((macs / most) * tallest, 1.5);
    if (macs) add(heaviest.paint, x, [tallest - height, height], gap);
    add(`stage-${device}`, x, LANES.stage);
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

function columnTip({ from, to, chief, macs }) {
  return [
    h("div", {}, h("b", {}, chief.op), " ", badge(chief.verdict)),
    h("code", {}, chief.name),
    h("div", {}, `Stage ${chief.stage}, ${engineOf(chief)}`),
    to - from > 1 && h("div", {}, `One of ${counted(to - from, "node")} here`),
    macs && h("div", {}, counted(macs, "multiply-add")),
  ];
}

function legend({ nodes, engines, devices }) {
  const verdicts = new Set(nodes.map((node) => node.verdict));
  return h(
    "span",
    { class: "legend" },
    engines.map((name, index) => swatch(`engine-${index % 4}`, name)),
    devices.includes("host") && swatch("host", "host"),
    WORST_FIRST.filter((verdict) => verdicts.has(verdict)).map((name) => swatch(name, name)),
  );
}
