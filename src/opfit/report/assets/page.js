// Wiring: from the address to what is on the screen.

const page = embedded("page");
const NARROWEST_PLOT = 240;
const drawnFrom = new Map();
const pictures = {};
let chosen = null;

/** Draws a part again only if what it shows has changed, so that open groups and the focus stay. */
function part(id, inputs, draw) {
  const element = byId(id);
  if (drawnFrom.get(id) === JSON.stringify(inputs)) return;
  drawnFrom.set(id, JSON.stringify(inputs));
  const focused = element.contains(document.activeElement) && document.activeElement;
  fill(element, draw());
  if (!focused) return;
  const again = [...element.querySelectorAll("[data-focus]")].find((e) => e.dataset.focus === focused.dataset.focus);
  (again ?? element).focus({ preventScroll: true });
}

/** What to open with: the node that says most about the outcome. */
function mostTelling({ views: [given], final, layers, fits, culprit }) {
  const hosted = fits === false ? final.nodes.filter((node) => node.device === "host") : [];
  return (
    layers.find((layer) => layer.name === culprit)?.node ??
    greatest(hosted, (node) => node.macs) ??
    given.causes[0]?.breaches[0].node ??
    greatest(layers, harm)?.node ??
    greatest(final.nodes, (node) => node.time || node.macs)
  );
}

function render() {
  const named = page.subjects.indexOf(state.on);
  const subject = openSubject(named < 0 ? page.first : named);
  const { index, final, layers } = subject;
  const listed = subject.views[state.findings ?? 0] ?? final;
  const picked = nodeAt(subject, state);
  chosen = picked ?? mostTelling(subject);
  document.body.classList.toggle("inspecting", Boolean(picked));

  for (const element of document.querySelectorAll("[data-of]")) element.hidden = +element.dataset.of !== index;
  section("hosted").hidden = !final.devices.includes("host");
  byId("by-layer").hidden = !layers.length;
  const mark = (selector, isCurrent) => {
    for (const element of document.querySelectorAll(selector)) element.ariaCurrent = isCurrent(element.dataset);
  };
  mark("tr[data-subject]", (data) => +data.subject === index);
  mark("[data-side]", (data) => +data.side === listed.side);
  if (byId("subjects")) byId("subjects").selectedIndex = index;
  if (byId("search").value !== (state.search ?? "")) byId("search").value = state.search ?? "";

  const keep = (name, drawn) => (pictures[name] = drawn).map(({ element }) => element);
  const width = Math.max(byId("maps").clientWidth, NARROWEST_PLOT);
  part("maps", [index], () => keep("maps", subject.views.filter(({ nodes }) => nodes.length).map(modelMap)));
  part("plot", [index, width], () => keep("plot", layers.length ? [errorPlot(subject, width)] : []));
  part("layers", [index, state.search, state.layers], () => layers.length && layerTable(subject));
  part("findings", [index, listed.side, state.search, state.only], () => findingList(listed));
  part("hosted", [index, state.search], () => hostList(final));
  part("stages", [index], () => stageTable(final));
  part("times", [index, state.search, state.times], () => timeTable(subject));
  part("inspector", [index, chosen && keyOf(chosen)], () => {
    byId("inspector").scrollTop = 0;
    return chosen && inspector(chosen);
  });
  part("contents", [index], contents);
  for (const picture of Object.values(pictures).flat()) picture.refresh();
  const key = chosen && keyOf(chosen);
  mark("[data-node]", (data) => data.node === key);
}

function contents() {
  const link = (target) => h("button", { click: () => target.scrollIntoView() }, target.dataset.name);
  return [...document.querySelectorAll("section[data-name]")].filter((each) => each.checkVisibility()).map(link);
}

function isOnScreen(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > innerHeight / 4 && top < (3 * innerHeight) / 4;
}

for (const control of document.querySelectorAll("[data-subject]")) {
  control.addEventListener("click", () => {
    const { subject, search = state.search } = control.dataset;
    go({ on: page.subjects[subject], search });
    (control.dataset.search ? section("findings") : byId("subject")).scrollIntoView();
  });
}
for (const control of document.querySelectorAll("[data-side]")) {
  control.addEventListener("click", () => go({ findings: +control.dataset.side || null }));
}
byId("subjects")?.addEventListener("change", ({ target }) => go({ on: page.subjects[target.selectedIndex] }));
byId("search").addEventListener("input", ({ target }) => {
  go({ search: target.value }, { minor: Boolean(state.search) });
  if (!["findings", "hosted", "times", "layers"].map(byId).some(isOnScreen)) section("findings").scrollIntoView();
});
addEventListener("popstate", followAddress);
addEventListener("resize", render);
followAddress();
