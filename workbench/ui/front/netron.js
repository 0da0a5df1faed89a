function render({ model, el }) {
  el.classList.add("wb-netron");
  const show = () => showNetron(model, el);
  model.on("change:link", show);
  show();
}
export default { render };
