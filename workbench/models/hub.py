"""Fetches those of a Hub model's files that are needed, into huggingface_hub's cache."""

import glob
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from workbench.checkpoints import read_config
from workbench.checkpoints.config import ADAPTER, Config
from workbench.core import Fault, Source, WorkbenchError, report
from workbench.models import hub_names
from workbench.models.fingerprints import CHAT_TEMPLATES
from workbench.models.local import absent, graphs_in, local_source, main_graph

CONFIGS = ["config.json", ADAPTER, "modules.json", "sentence_bert_config.json", "[0-9]_*/config.json"]
ADDITIONS = ["config_sentence_transformers.json", "config_setfit.json", "model_head.pkl"]
"""What sentence-transformers and SetFit keep beside an encoder. The pickle is fetched and hashed, and never loaded."""
TOKENIZER_FILES = ["*.txt", "*.model", "*.codes", "*.jinja", "*.tiktoken", "*.spm", "*.tokenizer"]
WEIGHTS = ("model.safetensors", "pytorch_model.bin")
STEP_WEIGHTS = ["[0-9]_*/model.safetensors", "[0-9]_*/pytorch_model.bin"]
OTHER_FOLDERS = "[!0-9]*/*"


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


def weights_at_hand(model: object) -> bool:
    """Return whether this names a model on disk, or one whose weights have been downloaded already."""
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(model, str) or not model.strip():
        return False
    with suppress(OSError, ValueError, RuntimeError, WorkbenchError):  # the name may be half typed
        if Path(model).expanduser().exists():
            return True
        place = hub_names.parse(model)
        files = [place.path] if place.is_graph else [str(place.folder / name) for name in WEIGHTS]
        return any(isinstance(try_to_load_from_cache(place.repository, x, revision=place.revision), str) for x in files)
    return False


def download(name: str, check: Callable[[Config], object] | None = None) -> Source:
    """Fetch the config and the tokenizer, and the weights too if `check` is given and does not refuse the config.

    A model with no PyTorch weights is fetched as ONNX. Offline, a cached model is used if its weights are whole.
    """
    model = _HubModel(name)
    place = model.place
    folder = model.fetch_small_files(place.folder)
    beside_config = folder
    if place.folder.name == "onnx":  # the config and the tokenizer usually lie one level up
        above = model.fetch_small_files(place.folder.parent)
        beside_config = folder if (folder / "config.json").exists() else above

    graph = ""
    if place.is_graph:
        graph = PurePosixPath(place.path).name
    elif check is None:
        folder = beside_config
    elif (folder / ADAPTER).exists():
        model.fetch_adapter()
    else:
        model.require_present(beside_config)
        check(read_config(beside_config))
        if not model.fetch_checkpoint(folder):
            graph = model.choose_graph(folder)
    if graph:
        model.fetch_graph(graph)
    model.require_present(folder / graph)

    if not place.path:  # the commit, for which the snapshot's folder is named, tells what it holds
        kind: Any = "onnx" if graph else "checkpoint"
        return Source(name=name, folder=folder, fingerprint=folder.name, kind=kind, file=graph)
    # One commit may hold several models, so a part of it goes by its contents, as a local model does.
    source = local_source(str(folder / graph), weights=check is not None)
    assert source
    return source.model_copy(update={"name": name})


class _HubModel:
    """A model on the Hub. Its commit is settled once, so that all of its files come from the same one."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.place = hub_names.parse(name)
        self.commit = _commit_of(self.place)

    def fetch_small_files(self, inside: PurePosixPath) -> Path:
        """Fetch all but the weights. A cache that transformers filled lacks the files that it had no use for."""
        folder = self._fetch(inside, ["*.json", *TOKENIZER_FILES, *ADDITIONS], [OTHER_FOLDERS], optional=True)
        if (folder / "chat_template.jinja").exists():  # any templates beside the default one have their own folder
            self._fetch(inside, [CHAT_TEMPLATES], optional=True)
        return folder

    def fetch_checkpoint(self, folder: Path) -> bool:
        """Fetch the PyTorch weights, and return whether there are any."""
        for weights in WEIGHTS:
            index = folder / f"{weights}.index.json"
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index.exists() else []
            self._fetch(self.place.folder, [*CONFIGS, *ADDITIONS, *STEP_WEIGHTS, weights, index.name, *shards])
            missing = ", ".join(shard for shard in shards if not (folder / shard).exists())
            if (folder / weights).exists() or (shards and not missing):
                return True
            if missing:
                raise WorkbenchError(f"{self.name} lacks part of its weights: {missing}. Go online to fetch them.")
        return False

    def fetch_adapter(self) -> None:
        """Fetch an adapter's weights, with those of a base model or of dense steps that lie beside them."""
        folder = self._fetch(self.place.folder, ["adapter_model.safetensors"])
        if not (folder / "adapter_model.safetensors").exists():
            self._fetch(self.place.folder, ["adapter_model.bin"])
        self.fetch_checkpoint(folder)

    def choose_graph(self, folder: Path) -> str:
        from huggingface_hub import errors, get_cached_repo_tree

        place = self.place
        graphs = graphs_in(folder)
        with suppress(errors.CachedRepoTreeNotFoundError):
            tree = get_cached_repo_tree(place.repository, revision=self.commit or place.revision)
            listed = [PurePosixPath(file.path) for file in tree]
            inside = [str(path.relative_to(place.folder)) for path in listed if path.is_relative_to(place.folder)]
            graphs = [path for path in inside if re.fullmatch(r"(onnx/)?[^/]+\.onnx", path)]
        graph = main_graph(self.name, graphs)
        if graph is None:
            raise WorkbenchError(
                f"{self.name} gave no model.safetensors, pytorch_model.bin or ONNX file. "
                "Choose another model, or go online."
            )
        return graph

    def fetch_graph(self, graph: str) -> None:
        """Fetch an ONNX file of the model's folder, with its weights and those of any dense step."""
        inside = self.place.folder
        self._fetch(inside, [glob.escape(graph), f"{glob.escape(graph)}[._]data*"])
        self._fetch(inside.parent if inside.name == "onnx" else inside, STEP_WEIGHTS[:1])

    def require_present(self, path: Path) -> None:
        place = self.place
        if place.path and not path.exists():
            raise WorkbenchError(
                f"{absent(self.name)}, and no model was found at {place.path} in the Hub's {place.repository}. "
                "Check the spelling, and the network connection."
            )

    def _fetch(
        self, inside: PurePosixPath, wanted: Sequence[str], unwanted: Sequence[str] = (), optional: bool = False
    ) -> Path:
        """Fetch the files that match these patterns in a folder of the repository, and return its cached copy."""
        from huggingface_hub import errors, snapshot_download
        from huggingface_hub.utils import httpx

        prefix = PurePosixPath(glob.escape(str(inside)))
        snapshot = partial(
            snapshot_download,
            self.place.repository,
            revision=self.commit or self.place.revision,
            allow_patterns=[str(prefix / pattern) for pattern in wanted],
            ignore_patterns=[str(prefix / pattern) for pattern in unwanted],
            tqdm_class=_progress_bar(),
        )
        # After these failures to connect, the library does not turn to its cache by itself.
        unreachable = (httpx.ProxyError, errors.LocalEntryNotFoundError) if self.commit else (httpx.ProxyError,)
        try:
            with suppress(*unreachable):
                return Path(snapshot()) / inside
            return Path(snapshot(local_files_only=True)) / inside
        except (OSError, httpx.HTTPError) as error:
            if optional and isinstance(error, errors.IncompleteSnapshotError):  # the Hub is out of reach
                return Path(error.snapshot_path) / inside
            raise _explained(self.name, error) from None


def _progress_bar() -> Any:
    """Return a tqdm class that passes the downloaded bytes on to the panel."""
    from tqdm import tqdm

    class Bar(tqdm):
        def update(self, n: float | None = 1) -> Any:
            super().update(n)
            if self.unit == "B" and self.total:
                report(f"{self.n / 1e6:.0f} of {self.total / 1e6:.0f} MB", min(1, self.n / self.total))

    return Bar


def _commit_of(place: hub_names.HubName) -> str | None:
    """Return the commit that `from_pretrained` would load: that of the config. Both then share the cached weights."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import httpx

    config = place.folder / "config.json"
    try:
        path = hf_hub_download(place.repository, str(config), revision=place.revision)
    except (OSError, httpx.HTTPError):
        return None  # the model may have no config, and any other cause shows when its files are fetched
    return Path(path).parents[len(config.parts) - 1].name


def _explained(name: str, error: BaseException) -> WorkbenchError:
    from huggingface_hub.errors import RevisionNotFoundError

    if isinstance(error, RevisionNotFoundError) or isinstance(error.__cause__, RevisionNotFoundError):
        place = hub_names.parse(name)
        return WorkbenchError(
            f"{place.repository} has no branch, tag or commit {place.revision or 'main'}. Check the spelling."
        )
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if getattr(response, "status_code", None) in (401, 403, 404):
        return WorkbenchError(
            f"{absent(name)}, and the Hub has no such model that you may read. Check the spelling. "
            "For a private or gated model, accept its terms and log in with `hf auth login`."
        )
    reason = (str(error) or repr(error)).splitlines()[0]
    return WorkbenchError(
        f"{absent(name)}, and as a Hub model it is not wholly cached and could not be downloaded ({reason}). "
        "Check the network connection, HF_HUB_OFFLINE and the free disk space, or give a local folder."
    )
