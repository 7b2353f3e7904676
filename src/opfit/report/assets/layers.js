// The quantized layers: a plot in the order that they run, and a table of those that hurt most.

const PLOT = { height: 240, left: 56, top: 12, bottom: 28 };
const CEILING_DB = 90;
const EXACT_DB = 300;
const MAX_DOTS = 600;

// JSON has no infinity: a layer without error may come as null.
const decibels = (sqnr) => ((sqnr ?? EXACT_DB) >= EXACT_DB ? "exact" : `${sqnr.toFixed(1)} dB`);
const precisionOf = (layer) => [layer.precision, layer.promoted && [" ", badge("promoted")]];

/** By the share of the error where that was measured, and else by each layer's own. */
const harm = (layer) => (layer.share === null ? -(layer.own ?? EXACT_DB) - EXACT_DB : layer.share);

function layerTable({ layers }) {
  const ratio = (title, key) => ({
    title,
    right: true,
    value: (layer) => layer[key] ?? EXACT_DB,
    cell: (layer) => decibels(layer[key]),
  });
  const most = greatest(layers, harm).share;
  const share = most && {
    title: "Error share",
    class: "measured",
    down: true,
    value: harm,
    cell: ({ share }) => share !== null && [h("span", {}, percent(share)), bar([["own", share]], most)],
  };
  const own = ratio("Own", "own");
  const columns = [
    { title: "#", right: true, value: ({ order }) => order, cell: ({ order }) => `${order + 1}` },
    NAME_COLUMN,
    { title: "Operator", value: (layer) => layer.op },
    { title: "Precision", value: (layer) => `${+!layer.promoted}${layer.precision}`, cell: precisionOf },
    own,
    ratio("Accumulated", "accumulated"),
    share,
  ].filter(Boolean);
  const isShown = (l) => matches(l.name, l.op, l.precision, l.promoted ? "promoted" : "", l.nodes);
  return sortedTable("layers", columns, layers.filter(isShown), share || own);
}

/** Drawn at the width that it has on the screen, so that its labels never shrink. */
function errorPlot({ layers, floor }, width) {
  const level = (sqnr) => Math.min(sqnr ?? CEILING_DB, CEILING_DB);
  const levels = layers.flatMap((layer) => [level(layer.own), level(layer.accumulated)]);
  const mark = floor ?? levels[0];
  const low = 10 * Math.floor(levels.reduce((a, b) => Math.min(a, b), mark - 1) / 10);
  const high = 10 * Math.ceil(levels.reduce((a, b) => Math.max(a, b), mark + 1) / 10);
  const { height, left, top, bottom } = PLOT;
  const step = (width - left) / layers.length;
  const x = (index) => left + (index + 0.5) * step;
  const y = (sqnr) => top + ((high - sqnr) / (high - low)) * (height - top - bottom);
  const rule = (sqnr, kind) => h("line", { class: kind, x1: left, x2: width, y1: y(sqnr), y2: y(sqnr) });
  const trace = (key) => `M${layers.map((layer, i) => `${x(i)} ${y(level(layer[key]))}`).join("L")}`;

  const spacing = 10 * Math.ceil((high - low) / 60);
  const ticks = Array.from({ length: (high - low) / spacing + 1 }, (_, i) => low + i * spacing);
  const label = (tick) => `${tick}${tick === CEILING_DB ? "+" : ""} dB`;
  const promoted = ({ promoted }, i) =>
    promoted && h("rect", { class: "promoted", x: x(i - 0.5), y: top, width: step, height: y(low) - top });
  const dot = (layer, kind, r) => h("circle", { class: kind, cx: x(layer.order), cy: y(level(layer.own)), r });
  const ring = h("g");
  const walk = (order) => () => {
    const layer = layers[clamp(order(chosen?.layer?.order ?? -1), 0, layers.length - 1)];
    if (layer.node) choose(layer.node, { minor: true });
  };
  const layerAt = (event) => {
    const box = picture.getBoundingClientRect();
    const [right, down] = [event.clientX - box.left, event.clientY - box.top];
    const away = ({ order }, sqnr) => Math.hypot(x(order) - right, y(level(sqnr)) - down);
    return greatest(layers, (layer) => -Math.min(away(layer, layer.own), away(layer, layer.accumulated)));
  };
  const tip = ({ op, name, precision, own, accumulated }) => [
    h("div", {}, h("b", {}, op), ` ${precision}`),
    h("code", {}, name),
    h("div", {}, `Own ${decibels(own)}, accumulated ${decibels(accumulated)}`),
  ];
  const picture = h(
    "svg",
    {
      width,
      height,
      tabindex: 0,
      role: "application",
      "aria-label": "Signal to noise by layer. The arrow keys go from layer to layer.",
      pointermove: (event) => showTip(event, tip(layerAt(event))),
      pointerleave: hideTip,
      click: (event) => layerAt(event).node && choose(layerAt(event).node),
      keydown: onKeys({
        ArrowLeft: walk((order) => order - 1),
        ArrowRight: walk((order) => order + 1),
        Home: walk(() => 0),
        End: walk(() => Infinity),
      }),
    },
    layers.map(promoted),
    ticks.map((tick) => [rule(tick, "grid"), h("text", { x: 0, y: y(tick) + 4 }, label(tick))]),
    floor !== null && rule(floor, "floor"),
    h("path", { class: "accumulated", d: trace("accumulated") }),
    layers.length > MAX_DOTS
      ? h("path", { class: "own", d: trace("own") })
      : layers.map((layer) => dot(layer, "own", 3)),
    ring,
    h("text", { x: left, y: height - 6 }, "first layer"),
    h("text", { x: width, y: height - 6, "text-anchor": "end" }, `layer ${grouped(layers.length)}`),
  );

  const keys = [
    swatch("own", "own"),
    swatch("accumulated", "accumulated"),
    layers.some((layer) => layer.promoted) && swatch("promoted", "promoted"),
    floor !== null && swatch("floor", `floor, ${floor} dB`),
  ];
  const title = [h("b", {}, "Signal to noise by layer"), h("span", { class: "range" }, "higher is better")];
  const caption = h("figcaption", {}, title, h("span", { class: "legend" }, keys));
  return {
    element: h("figure", { class: "plot" }, caption, picture),
    refresh: () => fill(ring, chosen?.layer && dot(chosen.layer, "ring", 7)),
  };
}
