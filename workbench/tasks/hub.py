"""Finds a model's files: in a local folder, or on the Hub and then in its cache."""

from pathlib import Path
from typing import Any

from workbench.cache import digest
from workbench.errors import WorkbenchError
from workbench.progress import report
from workbench.run import Source

SMALL_FILES = ["*.json", "*.txt", "*.model"]
WEIGHTS = (["model.safetensors", "model-*.safetensors"], ["pytorch_model*.bin"])


def local_source(name: str) -> Source | None:
    """A folder's fingerprint changes when a file in it does. None for what may be a Hub name."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        stats = [(path.name, path.stat()) for path in sorted(folder.iterdir()) if path.is_file()]
        state = [(file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats]
        return Source(name=name, folder=folder.resolve(), fingerprint=digest(str(folder.resolve()), state))
    if folder.exists():
        raise WorkbenchError(f"{name} is a file. Give the folder that holds config.json and the weights.")
    if name.startswith((".", "/", "~")) or "\\" in name or name.count("/") > 1:
        raise WorkbenchError(f"There is no folder {name}. Check the path, or give a Hub name such as owner/model.")
    return None


def download(name: str) -> Source:
    """Fetch the config, the tokenizer and one copy of the weights. Offline, a cached model is used as it is."""
    from huggingface_hub import errors, snapshot_download
    from tqdm import tqdm

    class Bar(tqdm):
        def update(self, n: float | None = 1) -> Any:
            super().update(n)
            if self.unit == "B" and self.total:
                report(f"{self.n / 1e6:.0f} of {self.total / 1e6:.0f} MB", min(1, self.n / self.total))

    problem = f"{name} has no PyTorch weights on the Hub. Choose a model with model.safetensors or pytorch_model.bin."
    for patterns in WEIGHTS:
        try:
            folder = Path(
                snapshot_download(name, allow_patterns=SMALL_FILES + patterns, ignore_patterns="*/*", tqdm_class=Bar)
            )
        except errors.HFValidationError:
            raise WorkbenchError(f"{name!r} is neither a folder nor a Hub name such as owner/model.") from None
        except (OSError, errors.HfHubHTTPError) as error:
            # A cache that lacks a few optional files is whole enough when the Hub is out of reach.
            folder = _cached(name) or _refuse(name, error)
        if any(next(folder.glob(pattern), None) for pattern in patterns):
            return Source(name=name, folder=folder, fingerprint=folder.name)
    raise WorkbenchError(problem)


def _cached(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for file in ("model.safetensors", "pytorch_model.bin"):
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
