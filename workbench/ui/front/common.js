// Put ahead of each widget's own script.

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children); // strings become text, never markup
  return node;
}

function button(label, title, onclick) {
  return element("button", { className: "jupyter-button widget-button wb-button", title, onclick }, label);
}

// The kernel does not know the URL prefix that the browser sees, but the page does.
function serverUrl(path) {
  const config = JSON.parse(document.getElementById("jupyter-config-data")?.textContent ?? "{}");
  const url = new URL((config.baseUrl ?? "/") + path, location.href);
  const xsrf = document.cookie.match(/\b_xsrf=([^;]*)/);
  if (xsrf) url.searchParams.set("_xsrf", xsrf[1]);
  return url;
}

async function reachable(path) {
  try {
    return (await fetch(serverUrl(path), { method: "HEAD" })).ok;
  } catch {
    return false;
  }
}

const NO_SERVER =
  "This page cannot reach the workbench's server extension, as in VS Code or with a kernel from another " +
  "environment. Start JupyterLab with the `workbench` command, " +
  "or install this package in the Jupyter server's environment and restart it.";
