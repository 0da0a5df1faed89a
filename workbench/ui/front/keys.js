// JupyterLab takes the arrow keys to move between cells, unless the control that has the focus is marked.
function render({ el }) {
  el.style.display = "none";
  const mark = ({ target }) => {
    if (target.matches?.(".wb :is(select, input, .noUi-handle)")) target.dataset.lmSuppressShortcuts = "true";
  };
  document.addEventListener("focusin", mark);
  return () => document.removeEventListener("focusin", mark);
}
export default { render };
