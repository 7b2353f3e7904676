// Wiring: which view is shown, and which node is chosen.

const page = embedded("page");
let shown = null;
let maps = [];

/** After `fit` there are two views of one model, and both maps stay in sight. */
const counterpartOf = (view) => (page.paired ? openView(1 - view.index) : null);

function show(view) {
  shown = view;
  if (!page.paired || !maps.length) {
    const drawn = page.paired ? [openView(0), openView(1)] : [view];
    maps = drawn.filter(({ nodes }) => nodes.length).map((each) => modelMap(each, choose));
    fill(byId("maps"), maps.map((map) => map.element));
  }
  for (const control of document.querySelectorAll("[data-view]")) {
    control.setAttribute("aria-current", Number(control.dataset.view) === view.index);
  }
  fill(byId("findings"), findingList(view, counterpartOf(view), choose));
}

function choose(view, node) {
  if (view !== shown) show(view);
  const counterpart = counterpartOf(view);
  fill(byId("inspector"), node && inspector(view, node, counterpart, choose));
  const relatives = (node && counterpart && relativesOf(view, node, counterpart)) || [];
  for (const map of maps) map.mark(map.view === view && node ? [node.inside ?? node] : relatives);
}

function start(index) {
  const view = openView(index);
  choose(view, view.causes[0]?.nodes[0].node ?? view.nodes[0]);
}

function chooseByName(name) {
  const node = openView(0).byName.get(name);
  if (!node) return;
  choose(openView(0), node);
  byId("inspector").scrollIntoView({ behavior: "smooth", block: "center" });
}

for (const control of document.querySelectorAll("[data-view]")) {
  control.addEventListener("click", () => start(Number(control.dataset.view)));
}
if (page.errors) fill(byId("plot"), errorPlot(page.errors, chooseByName));
start(page.first);
