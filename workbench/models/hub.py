"""Finds a model's files: in a local folder, or on the Hub and then in its cache."""

import glob
import hashlib
import json
import mmap
import re
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from workbench.checkpoints import read_config
from workbench.checkpoints.config import Config, has_tokenizer
from workbench.core import Fault, Source, WorkbenchError, report
from workbench.engine import digest
from workbench.models import hub_names

CONFIGS = ["config.json", "adapter_config.json", "modules.json", "sentence_bert_config.json", "[0-9]_*/config.json"]
ADDITIONS = ["config_sentence_transformers.json", "config_setfit.json", "model_head.pkl"]
"""What sentence-transformers and SetFit keep beside an encoder. The pickle is fetched and hashed, and never loaded."""
CHAT_TEMPLATES = "additional_chat_templates/*.jinja"
TOKENIZER_FILES = ["*.txt", "*.model", "*.codes", "*.jinja", "*.tiktoken", "*.spm", "*.tokenizer"]
WEIGHTS = ("model.safetensors", "pytorch_model.bin")
GRAPHS = ("model.onnx", "decoder_model.onnx", "decoder_model_merged.onnx", "model_quantized.onnx")
"""The usual names of a folder's main ONNX file, with the best to start from first."""
STEP_WEIGHTS = ["[0-9]_*/model.safetensors", "[0-9]_*/pytorch_model.bin"]
OTHER_FOLDERS = "[!0-9]*/*"
MODEL_FILE = re.compile(
    r"(.*config|modules|pruning|tokenizer.*|special_tokens_map|added_tokens|.*vocab.*|.*\.index)\.json"
    r"|(.*vocab.*|merges)\.txt|.*\.(safetensors|bin|model|codes)"
)
RARER_FILE = re.compile(
    r".*\.(jinja|tiktoken|spm|tokenizer)|dict\.txt|(config_.*|tekken|emoji|byte_maps|normalizer|word_.*)\.json"
    r"|chat_template\.json|model_head\.pkl"
)
TRAINING_STATE = ("training_args", "optimizer", "scheduler")
LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f])")
"""How an ONNX file names a weights file: this key, the name's length, and then the name."""
SETTLED_SECONDS = 2
"""File times can be this coarse, so a newer file could change again without its times showing it."""
_READ: dict[tuple[int, ...], tuple[str, set[str]]] = {}
QUANTIZATION_STATE = re.compile(
    r"_packed_params|(input|weight|output)_thresh|_weight_scale|quantized_weight|fake_quant|activation_post_process"
)


def local_source(name: str, weights: bool = True) -> Source | None:
    """Return a local model's source, or None for what may be a Hub name.

    Its fingerprint is made of its files' contents, which include the weights unless `weights` is False.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        checkpoint = any((*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")))
        if not checkpoint and (graph := _main_graph(name, _graphs_in(folder))):
            return graph_source(folder.resolve() / graph, weights).model_copy(update={"name": name})
        files = [path for path in _model_files(folder) if weights or path.suffix not in (".safetensors", ".bin")]
        return Source(name=name, folder=folder.resolve(), fingerprint=digest(_hashes(folder, files)))
    if folder.suffix.lower() == ".onnx" and folder.is_file():
        return graph_source(folder, weights).model_copy(update={"name": name})
    if folder.exists():
        raise WorkbenchError(f"{name} is a file. Give the folder that holds config.json and the weights, or an .onnx.")
    if hub_names.is_plainly_local(name):
        raise WorkbenchError(f"{_absent(name)}. Check the path, or give a Hub name such as owner/model.")
    return None


def _absent(name: str) -> str:
    return f"There is no {'file' if name.lower().endswith('.onnx') else 'folder'} {name}"


def config_at_hand(model: object) -> Config | None:
    """Return a checkpoint's config if no download is needed for it, or else None. Any other model has an empty one."""
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(model, str) or model.lower().endswith(".onnx"):
        return {}
    with suppress(OSError, ValueError, RuntimeError, WorkbenchError, Fault):  # the name may be half typed
        folder = Path(model).expanduser()
        if model and folder.is_dir():
            return read_config(folder)
        place = hub_names.parse(model)
        file = try_to_load_from_cache(place.repository, str(place.folder / "config.json"), revision=place.revision)
        if isinstance(file, str):
            return read_config(Path(file).parent)
    return None


def graph_source(path: Path, weights: bool = True) -> Source:
    """Return the source of an ONNX file. In the Hub's `onnx/` layout, its config and tokenizer are one level up."""
    path = path.absolute()  # not resolved: in the Hub's cache it is a link to a file with no suffix
    folder = path.parent
    above = path.parent.parent
    whole = (folder / "config.json").exists() and has_tokenizer(folder) and not (above / "modules.json").exists()
    if folder.name == "onnx" and (above / "config.json").exists() and not whole:
        folder = above
    files = [x for x in _model_files(folder) if x.parent != folder or x.suffix not in (".safetensors", ".bin")]
    graph, locations = _read(path) if weights else ("", set())
    fingerprint = digest(graph, _hashes(folder, [*files, *(path.parent / name for name in locations)]))
    file = path.relative_to(folder).as_posix()
    return Source(name=str(path), folder=folder, fingerprint=fingerprint, kind="onnx", file=file)


def _graphs_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in (*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx"))]


def _main_graph(model: str, graphs: Collection[str]) -> str | None:
    usual = [path for name in GRAPHS for path in (name, f"onnx/{name}") if path in graphs]
    if not usual and len(graphs) > 1:
        raise WorkbenchError(f"{model} holds several ONNX files. Give the path of one: {', '.join(sorted(graphs))}.")
    return next(iter(usual or graphs), None)


def _model_files(folder: Path) -> list[Path]:
    everything = (*folder.iterdir(), *folder.glob("[0-9]_*/*"), *folder.glob(CHAT_TEMPLATES))
    files = [path for path in everything if path.stem not in TRAINING_STATE]
    return [path for path in files if MODEL_FILE.fullmatch(path.name) or RARER_FILE.fullmatch(path.name)]


def _hashes(folder: Path, files: list[Path]) -> dict[str, str]:
    inside = (path for path in files if path.is_relative_to(folder) and path.is_file())
    return {path.relative_to(folder).as_posix(): _read(path)[0] for path in inside}


def _read(path: Path) -> tuple[str, set[str]]:
    """Return a file's hash and, for a graph, the weights files that it names. An untouched file is read only once."""
    stat = path.stat()
    names = set()
    key = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if key in _READ:
        return _READ[key]
    settled = time.time() - stat.st_ctime > SETTLED_SECONDS
    try:
        with path.open("rb") as file:
            if path.suffix.lower() == ".onnx" and stat.st_size:
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    names = {
                        data[x.end() : x.end() + ord(x[1])].decode(errors="replace") for x in LOCATION.finditer(data)
                    }
            found = hashlib.file_digest(file, "sha256").hexdigest(), names
    except OSError as error:
        raise WorkbenchError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
    return _READ.setdefault(key, found) if settled else found


def fingerprint_by_times(source: Source) -> str:
    """Return the fingerprint that runs stored by version 0.1.0 have, which is made of the files' sizes and times."""
    place = source.folder / source.file
    files = [
        x
        for x in source.folder.iterdir()
        if MODEL_FILE.fullmatch(x.name) or (source.file and x.name.startswith(place.stem))
    ]
    files += [x for x in source.folder.glob("[0-9]_*/*") if MODEL_FILE.fullmatch(x.name) and not source.file]
    stats = [(path.name, path.stat()) for path in sorted(files) if path.is_file()]
    return digest(str(place.resolve()), [(name, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for name, x in stats])


def download(name: str, check: Callable[[Config], object] | None = None) -> Source:
    """Fetch the config and the tokenizer, and the weights too if `check` is given and does not refuse the config.

    A model with no PyTorch weights is fetched as ONNX. Offline, a cached model is used if its weights are whole.
    """
    place = hub_names.parse(name)
    folder = _fetch_small_files(name, place.folder)
    beside_config = folder
    if place.folder.name == "onnx":  # the config and the tokenizer usually lie one level up
        above = _fetch_small_files(name, place.folder.parent)
        beside_config = folder if (folder / "config.json").exists() else above

    if place.is_graph:
        graph = _fetch_graph(name, PurePosixPath(place.path).name)
    elif check is None:
        folder = beside_config
        graph = ""
    else:
        _require_present(name, beside_config)
        check(read_config(beside_config))
        graph = "" if _fetch_checkpoint(name, folder) else _fetch_graph(name, _choose_graph(name, folder))
    _require_present(name, folder / graph)

    if not place.path:  # the commit, for which the snapshot's folder is named, tells what it holds
        kind: Any = "onnx" if graph else "checkpoint"
        return Source(name=name, folder=folder, fingerprint=folder.name, kind=kind, file=graph)
    # One commit may hold several models, so a part of it goes by its contents, as a local model does.
    source = local_source(str(folder / graph), weights=check is not None)
    assert source
    return source.model_copy(update={"name": name})


def _fetch_small_files(name: str, inside: PurePosixPath) -> Path:
    """Fetch all but the weights. A cache that transformers filled lacks the files that it had no use for."""
    folder = _fetch(name, inside, ["*.json", *TOKENIZER_FILES, *ADDITIONS], [OTHER_FOLDERS], optional=True)
    if (folder / "chat_template.jinja").exists():  # any templates beside the default one have a folder of their own
        _fetch(name, inside, [CHAT_TEMPLATES], optional=True)
    return folder


def _fetch_checkpoint(name: str, folder: Path) -> bool:
    """Fetch the PyTorch weights, and return whether there are any."""
    inside = hub_names.parse(name).folder
    for weights in WEIGHTS:
        index = folder / f"{weights}.index.json"
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index.exists() else []
        _fetch(name, inside, [*CONFIGS, *ADDITIONS, *STEP_WEIGHTS, weights, index.name, *shards])
        missing = [shard for shard in shards if not (folder / shard).exists()]
        if (folder / weights).exists() or (shards and not missing):
            return True
        if missing:
            raise WorkbenchError(f"{name} lacks part of its weights: {', '.join(missing)}. Go online to fetch them.")
    return False


def _choose_graph(name: str, folder: Path) -> str:
    from huggingface_hub import errors, get_cached_repo_tree

    place = hub_names.parse(name)
    graphs = _graphs_in(folder)
    with suppress(errors.CachedRepoTreeNotFoundError):
        listed = [PurePosixPath(file.path) for file in get_cached_repo_tree(place.repository, revision=place.revision)]
        inside = [str(path.relative_to(place.folder)) for path in listed if path.is_relative_to(place.folder)]
        graphs = [path for path in inside if re.fullmatch(r"(onnx/)?[^/]+\.onnx", path)]
    graph = _main_graph(name, graphs)
    if graph is None:
        raise WorkbenchError(
            f"{name} gave no model.safetensors, pytorch_model.bin or ONNX file. Choose another model, or go online."
        )
    return graph


def _fetch_graph(name: str, graph: str) -> str:
    """Fetch an ONNX file of the model's folder, with its weights and those of any dense step. Return its name."""
    inside = hub_names.parse(name).folder
    _fetch(name, inside, [glob.escape(graph), f"{glob.escape(graph)}[._]data*"])
    _fetch(name, inside.parent if inside.name == "onnx" else inside, STEP_WEIGHTS[:1])
    return graph


def _require_present(name: str, path: Path) -> None:
    place = hub_names.parse(name)
    if place.path and not path.exists():
        raise WorkbenchError(
            f"{_absent(name)}, and no model was found at {place.path} in the Hub's {place.repository}. "
            "Check the spelling, and the network connection."
        )


def _fetch(
    name: str, inside: PurePosixPath, wanted: Sequence[str], unwanted: Sequence[str] = (), optional: bool = False
) -> Path:
    """Fetch the files that match these patterns in a folder of the repository, and return the cache's copy of it."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import httpx
    from tqdm import tqdm

    class Bar(tqdm):
        def update(self, n: float | None = 1) -> Any:
            super().update(n)
            if self.unit == "B" and self.total:
                report(f"{self.n / 1e6:.0f} of {self.total / 1e6:.0f} MB", min(1, self.n / self.total))

    place = hub_names.parse(name)
    prefix = PurePosixPath(glob.escape(str(inside)))
    commit = _commit_of(place)
    snapshot = partial(
        snapshot_download,
        place.repository,
        revision=commit or place.revision,
        allow_patterns=[str(prefix / pattern) for pattern in wanted],
        ignore_patterns=[str(prefix / pattern) for pattern in unwanted],
        tqdm_class=Bar,
    )
    # After these failures to connect, the library does not turn to its cache by itself.
    unreachable = (httpx.ProxyError, errors.LocalEntryNotFoundError) if commit else (httpx.ProxyError,)
    try:
        with suppress(*unreachable):
            return Path(snapshot()) / inside
        return Path(snapshot(local_files_only=True)) / inside
    except errors.HFValidationError:
        raise hub_names.malformed(name) from None
    except errors.IncompleteSnapshotError as error:  # raised only when the Hub is out of reach
        return Path(error.snapshot_path) / inside if optional else _refuse(name, error)
    except (OSError, httpx.HTTPError) as error:
        return _refuse(name, error)


def _commit_of(place: hub_names.HubName) -> str | None:
    """Return the commit that `from_pretrained` would load: that of the config. Both then share the cached weights."""
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils import httpx

    config = place.folder / "config.json"
    try:
        path = hf_hub_download(place.repository, str(config), revision=place.revision)
    except (OSError, httpx.HTTPError, errors.HFValidationError):
        return None  # the model may have no config, and any other cause shows when its files are fetched
    return Path(path).parents[len(config.parts) - 1].name


def _refuse(name: str, error: BaseException) -> Path:
    from huggingface_hub.errors import RevisionNotFoundError

    if isinstance(error, RevisionNotFoundError) or isinstance(error.__cause__, RevisionNotFoundError):
        place = hub_names.parse(name)
        raise WorkbenchError(
            f"{place.repository} has no branch, tag or commit {place.revision or 'main'}. Check the spelling."
        ) from None
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if getattr(response, "status_code", None) in (401, 403, 404):
        raise WorkbenchError(
            f"{_absent(name)}, and the Hub has no such model that you may read. Check the spelling. "
            "For a private or gated model, accept its terms and log in with `hf auth login`."
        ) from None
    reason = (str(error) or repr(error)).splitlines()[0]
    raise WorkbenchError(
        f"{_absent(name)}, and as a Hub model it is not wholly cached and could not be downloaded ({reason}). "
        "Check the network connection, HF_HUB_OFFLINE and the free disk space, or give a local folder."
    ) from None
