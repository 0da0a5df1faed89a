// Each pane has a `root`, a `draw` for a new trace, and a `select` for a newly chosen layer.
function render({ model, el }) {
  el.classList.add("wb-explorer");
  el.dataset.lmSuppressShortcuts = "true"; // or JupyterLab would take the arrow keys, to move between cells
  const graph = graphPane(model, choose);
  const depth = depthPane(model, choose);
  const lists = listsPane(model, choose);
  const layer = layerPane(model);
  const panes = [graph, depth, lists, layer];
  let drawn = null;

  // A node that was just clicked is in view, so the graph must not move from under the pointer.
  function choose(name, { scroll = true } = {}) {
    drawn.selected = name;
    model.set("selected", name);
    model.save_changes();
    for (const pane of panes) pane.select(scroll);
  }

  // A new trace and its chosen layer arrive together, and their events come in no fixed order.
  function update() {
    const now = { trace: model.get("trace"), measure: model.get("measure"), selected: model.get("selected") };
    if (!now.trace.layers) return;
    const isNew = now.trace !== drawn?.trace || now.measure !== drawn.measure;
    const hasMoved = now.selected !== drawn?.selected;
    drawn = now;
    if (isNew) for (const pane of panes) pane.draw();
    if (isNew || hasMoved) for (const pane of panes) pane.select(hasMoved);
  }

  const showBusy = () => el.classList.toggle("wb-busy", model.get("busy"));
  for (const name of ["trace", "measure", "selected"]) model.on(`change:${name}`, update);
  model.on("change:busy", showBusy);
  el.append(graph.root, element("div", { className: "wb-trace-middle" }, depth.root, lists.root), layer.root);
  update();
  showBusy();
  return graph.close;
}
export default { render };
