function render({ model, el }) {
  const text = () => model.get("texts")[model.get("current")];
  const label = "Copy as Python";
  const control = button(label, "Copy the code that makes this run again", async () => {
    try {
      await navigator.clipboard.writeText(text());
      control.textContent = "Copied";
      setTimeout(() => (control.textContent = label), 1500);
    } catch {
      // Browsers keep the clipboard from pages served over plain HTTP.
      window.prompt("Copy this:", text().trim().split(/\n+/).join("; "));
    }
  });
  const update = () => (control.disabled = !text());
  for (const name of ["texts", "current"]) model.on(`change:${name}`, update);
  update();
  el.append(control);
}
export default { render };
