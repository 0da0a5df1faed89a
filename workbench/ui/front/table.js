function render({ model, el }) {
  el.classList.add("wb-table");
  const group = `wb-${Math.random()}`;
  function set(name, value) {
    model.set(name, value);
    model.save_changes();
  }
  function line([id, ...cells]) {
    if (!id) return element("tr", { className: "wb-group" }, element("td", { colSpan: 9 }, cells[0]));
    const ticked = model.get("ticked");
    const current = id === model.get("current");
    const pick = element("input", { type: "radio", name: group, checked: current, ariaLabel: `Show ${cells[0]}` });
    const tick = element("input", { type: "checkbox", checked: ticked.includes(id) });
    tick.ariaLabel = `${model.get("tick_label")}: ${cells[0]}`;
    pick.onchange = () => set("current", id);
    tick.onchange = () => set("ticked", tick.checked ? [...ticked, id] : ticked.filter((other) => other !== id));
    const row = element("tr", { className: current ? "wb-current" : "" });
    row.append(...[pick, ...cells, model.get("tick_label") && tick].map((cell) => element("td", {}, cell)));
    row.onclick = (event) => event.target.tagName === "INPUT" || set("current", id);
    return row;
  }
  function draw() {
    const focused = [...el.querySelectorAll("input")].indexOf(document.activeElement);
    const scrolled = el.scrollTop;
    const titles = ["", ...model.get("columns"), model.get("tick_label")].map((title) => element("th", {}, title));
    const body = element("tbody", {}, ...model.get("rows").map(line));
    el.replaceChildren(element("table", {}, element("thead", {}, element("tr", {}, ...titles)), body));
    el.querySelectorAll("input")[focused]?.focus();
    const below = (el.querySelector(".wb-current")?.offsetTop ?? 0) + 40 - el.clientHeight;
    el.scrollTop = Math.max(scrolled, below);
  }
  for (const name of ["columns", "rows", "current", "ticked"]) model.on(`change:${name}`, draw);
  draw();
}
export default { render };
