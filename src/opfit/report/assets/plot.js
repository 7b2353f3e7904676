// Each quantized layer's own and accumulated error, in the order that the layers run.

const PLOT = { width: 1100, height: 280, left: 48, top: 12, bottom: 28 };
const CEILING_DB = 90;
const MAX_DOTS = 600;

function errorPlot({ layers, floor }, chooseByName) {
  // JSON has no infinity: a layer without error comes as null.
  const level = (sqnr) => Math.min(sqnr ?? CEILING_DB, CEILING_DB);
  const levels = layers.flatMap((layer) => [level(layer.own), level(layer.accumulated)]);
  const low = 10 * Math.floor(levels.reduce((a, b) => Math.min(a, b), floor - 1) / 10);
  const high = 10 * Math.ceil(levels.reduce((a, b) => Math.max(a, b), floor + 1) / 10);
  const { width, height, left, top, bottom } = PLOT;
  const step = (width - left) / layers.length;
  const x = (index) => left + (index + 0.5) * step;
  const y = (sqnr) => top + ((high - sqnr) / (high - low)) * (height - top - bottom);
  const rule = (sqnr, kind) => h("line", { class: kind, x1: left, x2: width, y1: y(sqnr), y2: y(sqnr) });
  const trace = (key) => `M${layers.map((layer, i) => `${x(i)} ${y(level(layer[key]))}`).join("L")}`;

  const spacing = 10 * Math.ceil((high - low) / 80);
  const ticks = Array.from({ length: (high - low) / spacing + 1 }, (_, i) => low + i * spacing);
  const raised = ({ raised }, i) =>
    raised && h("rect", { class: "raised", x: x(i - 0.5), y: top, width: step, height: y(low) - top });
  const dot = (layer, i) => h("circle", { class: "own", cx: x(i), cy: y(level(layer.own)), r: 2.6 });
  const picture = h(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Error by layer" },
    layers.map(raised),
    ticks.map((tick) => [rule(tick, "grid"), h("text", { x: 0, y: y(tick) + 4 }, `${tick} dB`)]),
    rule(floor, "floor"),
    layers.length > MAX_DOTS ? h("path", { class: "own", d: trace("own") }) : layers.map(dot),
    h("path", { class: "accumulated", d: trace("accumulated") }),
    h("text", { x: left, y: height - 6 }, "first layer"),
    h("text", { x: width, y: height - 6, "text-anchor": "end" }, `layer ${grouped(layers.length)}`),
  );

  const layerAt = (event) => layers[Math.max(Math.floor((across(picture, event) * width - left) / step), 0)];
  const shown = (sqnr) => (sqnr === null ? "exact" : `${sqnr.toFixed(1)} dB`);
  picture.addEventListener("pointermove", (event) => {
    const { op, name, precision, own, accumulated } = layerAt(event);
    showTip(
      event,
      h("div", {}, h("b", {}, op), ` ${precision}`),
      h("code", {}, name),
      h("div", {}, `Own ${shown(own)}, accumulated ${shown(accumulated)}`),
    );
  });
  picture.addEventListener("pointerleave", hideTip);
  picture.addEventListener("click", (event) => chooseByName(layerAt(event).name));

  const keys = [
    swatch("own", "own"),
    swatch("accumulated", "accumulated"),
    layers.some((layer) => layer.raised) && swatch("raised", "raised"),
    swatch("floor", `floor, ${floor} dB`),
  ];
  const title = [h("b", {}, "Signal to noise by layer"), h("span", { class: "range" }, "higher is better")];
  const caption = h("figcaption", {}, title, h("span", { class: "legend" }, keys));
  return h("figure", { class: "plot" }, caption, picture);
}
