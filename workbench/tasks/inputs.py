"""What stages feed a model with: tokens, or a module's own example inputs. Both answer the same calls."""

from pathlib import Path
from typing import Any

from workbench.cache import Entry
from workbench.run import Finding
from workbench.tasks.arrays import FILE, Arrays
from workbench.tasks.tokens import Tokens

Inputs = Tokens | Arrays


def load_inputs(folder: Path) -> Inputs:
    return Arrays.load(folder) if (folder / FILE).exists() else Tokens.load(folder)


def pin(
    out: Path, inputs: Entry, batch_size: int | None, length: int | None, buckets: tuple[int, ...], report: bool
) -> dict[str, Any]:
    """The stage that fits inputs to an export of fixed shape. The original is then given the very same batches."""
    loaded = load_inputs(inputs.folder)
    loaded.pinned(batch_size, length, buckets).save(out)
    length = max(buckets, default=length)
    cut = sum(each > (length or each) for each in loaded.lengths) if report else 0
    note = Finding(code="data", severity="info", message=f"{cut:,} examples were cut to the fixed length of {length}.")
    return {"findings": [note] if cut else []}
