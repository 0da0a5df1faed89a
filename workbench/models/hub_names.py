"""Reads a model's name on the Hub: owner/model, then optionally @revision, then optionally a folder or an ONNX file."""

from pathlib import Path, PurePosixPath
from typing import NamedTuple

from workbench.core import WorkbenchError


class HubName(NamedTuple):
    repository: str
    revision: str | None = None
    path: str = ""
    """A folder or an ONNX file in the repository."""

    @property
    def is_graph(self) -> bool:
        return self.path.lower().endswith(".onnx")

    @property
    def folder(self) -> PurePosixPath:
        """The folder in the repository that holds the model."""
        return PurePosixPath(self.path).parent if self.is_graph else PurePosixPath(self.path)


def parse(name: str) -> HubName:
    from huggingface_hub import errors, parse_hf_uri
    from huggingface_hub.utils import validate_repo_id

    repository, _, revision = name.partition("@")
    try:
        if "/" not in repository:  # the oldest models, such as gpt2, have no owner
            validate_repo_id(repository)
            return HubName(repository, revision or None)
        uri = parse_hf_uri(f"hf://models/{name}")
    except (errors.HfUriError, errors.HFValidationError):
        raise _malformed(name) from None
    if ".." in PurePosixPath(uri.path_in_repo).parts:
        raise _malformed(name)
    return HubName(uri.id, uri.revision, uri.path_in_repo)


def _malformed(name: str) -> WorkbenchError:
    return WorkbenchError(
        f"{name!r} is neither a folder nor a Hub name such as owner/model, owner/model@revision or owner/model/folder."
    )


def is_plainly_local(name: str) -> bool:
    """Return whether a path that does not exist is surely a mistyped one, so that the Hub need not be asked."""
    if name.startswith((".", "/", "~")) or "\\" in name:
        return True
    starts_in_a_folder = Path(name.partition("/")[0]).is_dir()
    return name.count("/") > 1 and "@" not in name and starts_in_a_folder
