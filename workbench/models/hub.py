"""Finds a model's files: in a local folder, or on the Hub and then in its cache."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench.core import Source, WorkbenchError, report
from workbench.engine import digest
from workbench.tasks import read_config
from workbench.tasks.config import Config

CONFIGS = ["config.json", "adapter_config.json", "modules.json", "sentence_bert_config.json", "[0-9]_*/config.json"]
SMALL_FILES = ["*.json", "*.txt", "*.model"]
WEIGHTS = (["model.safetensors", "model-*.safetensors"], ["pytorch_model*.bin"])
STEP_WEIGHTS = ["[0-9]_*/model.safetensors", "[0-9]_*/pytorch_model.bin"]
OTHER_FOLDERS = "[!0-9]*/*"
MODEL_FILE = re.compile(
    r"(.*config|modules|pruning|tokenizer.*|special_tokens_map|added_tokens|.*vocab.*|.*\.index)\.json"
    r"|(.*vocab.*|merges)\.txt|.*\.(safetensors|bin|model|codes)"
)
QUANTIZATION_STATE = re.compile(
    r"_packed_params|(input|weight|output)_thresh|_weight_scale|quantized_weight|fake_quant|activation_post_process"
)


def local_source(name: str) -> Source | None:
    """Return a local model's source, whose fingerprint changes with its files, or None for what may be a Hub name."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        files = [path for path in (*folder.iterdir(), *folder.glob("[0-9]_*/*")) if MODEL_FILE.fullmatch(path.name)]
        return Source(name=name, folder=folder.resolve(), fingerprint=_fingerprint(folder, files))
    if folder.suffix.lower() == ".onnx" and folder.is_file():
        path = folder.absolute()  # not resolved: in the Hub's cache it is a link to a file with no suffix
        beside = [x for x in path.parent.iterdir() if x.name.startswith(path.stem) or MODEL_FILE.fullmatch(x.name)]
        return Source(
            name=name, folder=path.parent, fingerprint=_fingerprint(path, beside), kind="onnx", file=path.name
        )
    if folder.exists():
        raise WorkbenchError(f"{name} is a file. Give the folder that holds config.json and the weights, or an .onnx.")
    if name.startswith((".", "/", "~")) or "\\" in name or name.count("/") > 1:
        raise WorkbenchError(f"There is no folder {name}. Check the path, or give a Hub name such as owner/model.")
    return None


def _fingerprint(place: Path, files: list[Path]) -> str:
    stats = [(path.name, path.stat()) for path in sorted(files) if path.is_file()]
    return digest(str(place.resolve()), [(name, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for name, x in stats])


def download(name: str, check: Callable[[Config], object] | None = None) -> Source:
    """Fetch the config and the tokenizer, and the weights too if `check` is given and does not refuse the config.

    Offline, a cached model is used as it is.
    """
    from huggingface_hub import errors, snapshot_download
    from tqdm import tqdm

    class Bar(tqdm):
        def update(self, n: float | None = 1) -> Any:
            super().update(n)
            if self.unit == "B" and self.total:
                report(f"{self.n / 1e6:.0f} of {self.total / 1e6:.0f} MB", min(1, self.n / self.total))

    def fetch(patterns: list[str]) -> Path:
        try:
            return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=OTHER_FOLDERS, tqdm_class=Bar))
        except errors.HFValidationError:
            raise WorkbenchError(f"{name!r} is neither a folder nor a Hub name such as owner/model.") from None
        except (OSError, errors.HfHubHTTPError) as error:
            # A cache that lacks a few optional files is whole enough when the Hub is out of reach.
            return _cached(name) or _refuse(name, error)

    if check is None:
        folder = fetch(SMALL_FILES)
        return Source(name=name, folder=folder, fingerprint=folder.name)
    check(read_config(fetch(CONFIGS)))
    for patterns in WEIGHTS:
        folder = fetch(SMALL_FILES + STEP_WEIGHTS + patterns)
        if any(next(folder.glob(pattern), None) for pattern in patterns):
            return Source(name=name, folder=folder, fingerprint=folder.name)
    message = f"{name} gave no model.safetensors or pytorch_model.bin. Choose a PyTorch model, or go online."
    raise WorkbenchError(message)


def _cached(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for file in ("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json", "tokenizer_config.json"):
        if isinstance(path := try_to_load_from_cache(name, file), str):
            return Path(path).parent
    return None


def _refuse(name: str, error: BaseException) -> Path:
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if getattr(response, "status_code", None) in (401, 403, 404):
        raise WorkbenchError(
            f"There is no folder {name}, and the Hub has no such model that you may read. Check the spelling. "
            "For a private or gated model, accept its terms and log in with `hf auth login`."
        ) from None
    raise WorkbenchError(
        f"{name} is not cached and could not be downloaded ({str(error).splitlines()[0]}). "
        "Check the network connection, HF_HUB_OFFLINE and the free disk space, or give a local folder."
    ) from None
