// In pieces, because Jupyter drops the connection on a message of over 10 MB.
const PIECE = 2 ** 22;

function render({ model, el }) {
  const input = element("input", { type: "file", hidden: true });
  input.onchange = async () => {
    const [file] = input.files;
    const about = { name: file.name, size: file.size };
    if (file.size > model.get("limit")) model.send(about);
    else
      for (let start = 0; start === 0 || start < file.size; start += PIECE)
        model.send({ ...about, start }, undefined, [await file.slice(start, start + PIECE).arrayBuffer()]);
    input.value = "";
  };
  el.append(button("Upload", model.get("hint"), () => input.click()), input);
}
export default { render };
