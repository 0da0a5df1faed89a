function render({ model, el }) {
  el.classList.add("wb-netron");
  async function show() {
    const link = model.get("link");
    const found = link && (await reachable(link));
    if (link !== model.get("link")) return;
    if (!found) {
      el.replaceChildren(link ? `${NO_SERVER} Or open this file in Netron yourself: ${model.get("path")}` : "");
      return;
    }
    const page = serverUrl("workbench/netron/");
    page.search = new URLSearchParams({ url: serverUrl(link), identifier: link.split("/").pop() });
    el.replaceChildren(element("iframe", { src: page, title: "The model's graph in Netron" }));
  }
  model.on("change:link", show);
  show();
}
export default { render };
