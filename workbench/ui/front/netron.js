function render({ model, el }) {
  el.classList.add("wb-netron");
  const show = () => showNetron(model, el);
  model.on("change:link", show);
  show();
  // Netron centres a graph once. When a second pane halves this one, the graph would lie beyond its edge.
  let width = 0;
  new ResizeObserver(() => {
    if (!el.clientWidth) return;
    if (width && Math.abs(el.clientWidth - width) > 100) show();
    width = el.clientWidth;
  }).observe(el);
}
export default { render };
