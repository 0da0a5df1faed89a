// Put ahead of the script of each widget that shows Netron.

// Netron follows the system's theme, and gives a node's properties too little room in a narrow pane.
function adapt(page) {
  const narrow = "@media (max-width: 520px) { .sidebar { width: 100% !important; z-index: 9; } }";
  page.head.append(Object.assign(page.createElement("style"), { textContent: narrow }));
  const rules = [...page.styleSheets].flatMap((sheet) => [...sheet.cssRules]);
  const dark = rules.filter((rule) => rule.media?.mediaText.includes("prefers-color-scheme: dark"));
  const follow = () => {
    for (const rule of dark) rule.media.mediaText = document.body.dataset.jpThemeLight === "false" ? "all" : "not all";
  };
  new MutationObserver(follow).observe(document.body, { attributeFilter: ["data-jp-theme-light"] });
  follow();
}

// Fill `holder` with Netron, showing the file of the model's `link`. `onload` is given Netron's window.
async function showNetron(model, holder, onload = () => {}) {
  const link = model.get("link");
  const found = link && (await reachable(link));
  if (link !== model.get("link")) return;
  if (!found) {
    holder.replaceChildren(link ? `${NO_SERVER} Or open this file in Netron yourself: ${model.get("path")}` : "");
    return;
  }
  const page = serverUrl("workbench/netron/");
  page.search = new URLSearchParams({ url: serverUrl(link), identifier: link.split("/").pop() });
  const frame = element("iframe", { src: page, title: "The model's graph in Netron" });
  frame.onload = () => {
    onload(frame.contentWindow);
    adapt(frame.contentDocument);
  };
  holder.replaceChildren(frame);
}
