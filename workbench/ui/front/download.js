function render({ model, el }) {
  const note = element("div", { className: "wb-hint" });
  let asked = false; // the same panel may be on screen twice
  const control = button(model.get("label"), model.get("hint"), () => {
    asked = true;
    model.send({});
  });
  const update = () => (control.disabled = model.get("disabled"));
  model.on("change:disabled", update);
  model.on("msg:custom", async ({ link, path }) => {
    if (!asked) return;
    asked = false;
    if (await reachable(link)) element("a", { href: serverUrl(link), download: link.split("/").pop() }).click();
    else note.textContent = `Saved as ${path}`;
  });
  update();
  el.append(control, note);
}
export default { render };
