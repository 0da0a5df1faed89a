"""Finds the model in a local folder or an ONNX file."""

import re
from collections.abc import Collection
from pathlib import Path

from workbench.checkpoints.config import has_tokenizer
from workbench.core import Source, WorkbenchError
from workbench.engine import digest
from workbench.models import hub_names
from workbench.models.fingerprints import contents, hashes, model_files

WEIGHT_SUFFIXES = (".safetensors", ".bin")
GRAPHS = ("model.onnx", "decoder_model.onnx", "decoder_model_merged.onnx", "model_quantized.onnx")
"""The usual names of a folder's main ONNX file, with the best to start from first."""
QUANTIZATION_STATE = re.compile(
    r"_packed_params|(input|weight|output)_thresh|_weight_scale|quantized_weight|fake_quant|activation_post_process"
)
"""The names of tensors that only a checkpoint saved during or after quantization has."""


def local_source(name: str, weights: bool = True) -> Source | None:
    """Return a local model's source, or None for what may be a Hub name.

    Its fingerprint is made of its files' contents, which include the weights unless `weights` is False.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        checkpoint = any((*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")))
        graph = None if checkpoint else main_graph(name, graphs_in(folder))
        if graph:
            return graph_source(folder.resolve() / graph, weights).model_copy(update={"name": name})
        files = [path for path in model_files(folder) if weights or path.suffix not in WEIGHT_SUFFIXES]
        return Source(name=name, folder=folder.resolve(), fingerprint=digest(hashes(folder, files)))
    if folder.suffix.lower() == ".onnx" and folder.is_file():
        return graph_source(folder, weights).model_copy(update={"name": name})
    if folder.exists():
        raise WorkbenchError(f"{name} is a file. Give the folder that holds config.json and the weights, or an .onnx.")
    if hub_names.is_plainly_local(name):
        raise WorkbenchError(f"{absent(name)}. Check the path, or give a Hub name such as owner/model.")
    return None


def absent(name: str) -> str:
    return f"There is no {'file' if name.lower().endswith('.onnx') else 'folder'} {name}"


def graph_source(path: Path, weights: bool = True) -> Source:
    """Return the source of an ONNX file. In the Hub's `onnx/` layout, its config and tokenizer are one level up."""
    path = path.absolute()  # not resolved: in the Hub's cache it is a link to a file with no suffix
    folder = path.parent
    above = path.parent.parent
    whole = (folder / "config.json").exists() and has_tokenizer(folder) and not (above / "modules.json").exists()
    if folder.name == "onnx" and (above / "config.json").exists() and not whole:
        folder = above
    files = [x for x in model_files(folder) if x.parent != folder or x.suffix not in WEIGHT_SUFFIXES]
    graph_hash, weights_files = contents(path) if weights else ("", set())
    files += [path.parent / name for name in weights_files]
    fingerprint = digest(graph_hash, hashes(folder, files))
    file = path.relative_to(folder).as_posix()
    return Source(name=str(path), folder=folder, fingerprint=fingerprint, kind="onnx", file=file)


def graphs_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in (*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx"))]


def main_graph(model: str, graphs: Collection[str]) -> str | None:
    usual = [path for name in GRAPHS for path in (name, f"onnx/{name}") if path in graphs]
    if not usual and len(graphs) > 1:
        raise WorkbenchError(f"{model} holds several ONNX files. Give the path of one: {', '.join(sorted(graphs))}.")
    return next(iter(usual or graphs), None)
