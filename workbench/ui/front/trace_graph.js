// Netron, with its nodes coloured by error. Netron has no interface for that, so this reaches into its page.

const NETRON_STYLE = `
  .graph-node { --fill: var(--wb-light-fill, #e2e2e2); --ink: var(--wb-light-ink, #555); --outline: #0069d9; }
  @media (prefers-color-scheme: dark) {
    .graph-node { --fill: var(--wb-dark-fill, #555); --ink: var(--wb-dark-ink, #ccc); --outline: #4fd0ff; }
  }
  .graph-node > .node-item > path { fill: var(--fill) !important; }
  .graph-node > .node-item > text { fill: var(--ink) !important; }
  .wb-chosen > .node-border { stroke: var(--outline) !important; stroke-width: 4px !important; }
  #sidebar-model-button, #sidebar-target-button { display: none !important; }`;
const FIRST_ZOOM = 0.75;

function legend(bounds) {
  const isCrowded = bounds[0] < 0.1; // longer numbers leave room for only every other one
  const steps = HEAT.light.map((_, step) => {
    const hasLabel = isCrowded ? step % 2 === 1 : step > 0;
    const label = hasLabel ? element("span", {}, number(bounds[step - 1])) : "";
    return element("div", {}, heated(element("i"), step), label);
  });
  return [...steps, "% error"];
}

// Netron's nodes, by the names of their outputs. The nodes themselves may have no names.
function nodesByOutput(graph) {
  const found = new Map();
  for (const { label: node } of graph.nodes.values()) {
    if (node.class !== "graph-node") continue;
    for (const value of node.outputs.flatMap((output) => output.value)) found.set(value.name, node.element);
  }
  return found;
}

function boxAround(a, b) {
  const left = Math.min(a.left, b.left);
  const top = Math.min(a.top, b.top);
  return new DOMRect(left, top, Math.max(a.right, b.right) - left, Math.max(a.bottom, b.bottom) - top);
}

// A layer's nodes may lie far apart, as those that prepare the attention mask do. So this shows its last node,
// and as many of the nearest others as fit.
function scrollToNodes(pane, nodes) {
  if (!nodes.length) return;
  const boxes = nodes.map((node) => node.getBoundingClientRect());
  const last = boxes.reduce((a, b) => (b.bottom > a.bottom ? b : a));
  const distance = (box) => Math.hypot(box.x - last.x, box.y - last.y);
  let shown = last;
  for (const box of boxes.sort((a, b) => distance(a) - distance(b))) {
    const larger = boxAround(shown, box);
    if (larger.width <= pane.clientWidth && larger.height <= pane.clientHeight) shown = larger;
  }
  pane.scrollBy(shown.x + (shown.width - pane.clientWidth) / 2, shown.y + (shown.height - pane.clientHeight) / 2);
}

// A node's properties would hide the layer that was just chosen.
function closeProperties(page) {
  if (page.getElementById("sidebar").style.opacity !== "1") return;
  const focused = document.activeElement;
  page.getElementById("sidebar-closebutton").dispatchEvent(new Event("click")); // click() would follow its link
  focused?.focus({ preventScroll: true }); // Netron takes the focus as it closes them
}

function graphPane(model, choose) {
  const holder = element("div", { className: "wb-netron" });
  const colours = element("div", { className: "wb-ramp", title: ABOUT_ERROR });
  const options = ["added", "built_up", "harm"].map((name) => new Option(MEASURES[name].title, name));
  const measure = element("select", { ariaLabel: "The error that colours the nodes" }, ...options);
  measure.onchange = () => {
    model.set("measure", measure.value);
    model.save_changes();
  };
  const top = element("div", { className: "wb-legend" }, measure, colours);
  const help = note("Click a node to choose its layer, or twice for its properties. Grey nodes were not traced.");
  let link = ""; // of the file that Netron was given
  let netron = null; // its window
  let graph = null;
  let nodes = new Map();
  let layerOf = new Map();
  let outlined = [];
  let isScrollDue = false;

  const nodesOf = (layer) => [...new Set(layer.nodes.map((name) => nodes.get(name)).filter(Boolean))];

  function colour() {
    const field = model.get("measure");
    const bounds = heatBounds(model.get("trace"), field);
    measure.value = field;
    measure.title = MEASURES[field].about;
    colours.replaceChildren(...legend(bounds));
    for (const node of layerOf.keys()) {
      node.removeAttribute("style");
      node.querySelector(":scope > title")?.remove();
      delete node.dataset.heat;
    }
    // The worst come last, so that a node of two layers ends up with the worse one.
    const layers = [...model.get("trace").layers].sort((a, b) => severity(a[field]) - severity(b[field]) || 0);
    layerOf = new Map(layers.flatMap((layer) => nodesOf(layer).map((node) => [node, layer])));
    for (const [node, layer] of layerOf) {
      heated(node, heatStep(layer[field], bounds));
      node.append(svg("title", {}, `${layer.name}\n${MEASURES[field].title}: ${percent(layer[field])}`));
    }
  }

  function select(scroll = true) {
    const layer = model.get("trace").layers.find(({ name }) => name === model.get("selected"));
    for (const node of outlined) node.classList.remove("wb-chosen");
    outlined = layer ? nodesOf(layer) : [];
    for (const node of outlined) node.classList.add("wb-chosen");
    isScrollDue = scroll;
    scrollIfDue();
  }

  function scrollIfDue() {
    if (!isScrollDue || !graph || !holder.clientWidth) return;
    isScrollDue = false;
    closeProperties(netron.document);
    scrollToNodes(netron.document.getElementById("target"), outlined);
  }

  // Netron answers a click with a sidebar that covers a narrow pane, so it gets only the second click of two.
  function onClick(event) {
    if (event.detail > 1) return;
    event.stopPropagation();
    const layer = layerOf.get(event.target.closest(".graph-node"));
    if (layer) choose(layer.name, { scroll: false });
  }

  function onLoad(page) {
    netron = page;
    page.document.head.append(Object.assign(page.document.createElement("style"), { textContent: NETRON_STYLE }));
    page.document.getElementById("target").addEventListener("click", onClick, { capture: true });
  }

  // Netron announces neither its first drawing nor the new one after each change in its menu, so this is polled.
  function follow() {
    if (!holder.clientWidth) {
      if (!graph) link = ""; // Netron measures its text, so what it lays out while hidden must be done again
      return;
    }
    if (link !== model.get("link")) {
      link = model.get("link");
      netron = graph = null;
      showNetron(model, holder, onLoad);
    }
    const drawn = netron?.__view__?.target;
    if (drawn && drawn !== graph) {
      graph = drawn;
      graph.zoom = FIRST_ZOOM;
      nodes = nodesByOutput(graph);
      colour();
      select();
    }
    scrollIfDue();
  }

  const timer = setInterval(follow, 150);
  const root = element("div", { className: "wb-trace-graph" }, top, holder, help);
  return { root, draw: colour, select, close: () => clearInterval(timer) };
}
