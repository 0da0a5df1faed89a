function render({ model, el }) {
  const label = "Copy as Python";
  const control = button(label, "Copy the code that makes this run again", async () => {
    try {
      await navigator.clipboard.writeText(model.get("text"));
      control.textContent = "Copied";
      setTimeout(() => (control.textContent = label), 1500);
    } catch {
      // Browsers keep the clipboard from pages served over plain HTTP.
      window.prompt("Copy this:", model.get("text").trim().split(/\n+/).join("; "));
    }
  });
  const update = () => (control.disabled = !model.get("text"));
  model.on("change:text", update);
  update();
  el.append(control);
}
export default { render };
