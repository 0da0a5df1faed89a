"""What comes out of a recipe: a run, with its measurements and findings."""

from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from workbench.errors import WorkbenchError
from workbench.recipe import Recipe

Severity = Literal["error", "warning", "info"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class Repair(Record):
    """A change to the recipe that cures a fault. One that keeps the outputs is `automatic`."""

    label: str
    changes: dict[str, Any]
    automatic: bool = False

    @field_validator("changes")
    @classmethod
    def _as_in_a_recipe(cls, changes: dict[str, Any]) -> dict[str, Any]:
        return {name: tuple(value) if isinstance(value, list) else value for name, value in changes.items()}

    def to_python(self) -> str:
        return f"bench.run(run.recipe.replace({', '.join(f'{k}={v!r}' for k, v in self.changes.items())}))"


class Finding(Record):
    """What happened, where and why, and what to do about it."""

    code: str
    severity: Severity
    message: str
    fix: str = ""
    where: str | None = None
    repairs: tuple[Repair, ...] = ()
    script: str | None = None
    """Python that shows the failure, for a bug report."""

    def __str__(self) -> str:
        place = f" ({self.where})" if self.where else ""
        offers = "".join(f"\n  {repair.label}: {repair.to_python()}" for repair in self.repairs)
        return f"{self.severity} [{self.code}]{place}: {self.message} {self.fix}".rstrip() + offers


class Fault(Exception):
    """Raised by a stage that knows why it cannot go on. It ends up in a failed run, never with the caller."""

    def __init__(self, code: str, message: str, fix: str, where: str | None = None, **more: Any) -> None:
        super().__init__(message)
        self.finding = Finding(code=code, severity="error", message=message, fix=fix, where=where, **more)


class Source(Record):
    """A model as it was at one moment."""

    name: str
    folder: Path
    fingerprint: str
    kind: Literal["checkpoint", "module", "onnx"] = "checkpoint"
    file: str = ""
    """The name of an ONNX model in its folder."""
    repairs: tuple[str, ...] = ()
    """Made on each copy as it is loaded."""
    tokenizer: "Source | None" = None
    """Where it is not the model's own."""

    @property
    def tokenizer_folder(self) -> Path:
        return (self.tokenizer or self).folder


class Rows(Record):
    """A set of examples kept in the workspace."""

    name: str
    digest: str
    count: int
    labelled: bool
    part: str | None = None
    """Where no file of the user's holds just these rows: what a search split them off for, or "given"."""
    options: dict[str, Any] = {}
    """The columns, labels and max_rows that they were read with."""


class Preview(Record):
    """How the data is read: its first rows, the column for each role, and the model's label for each of the file's.

    Where reading fails, `problem` says why, and `labels` may hold a mapping to try.
    """

    task: str
    header: list[str]
    columns: dict[str, str | None]
    rows: list[list[str]]
    count: int | None
    labels: dict[str, str | None]
    model_labels: list[str]
    notes: list[str]
    problem: str | None

    def _repr_html_(self) -> str:
        from workbench.card import preview_html

        return preview_html(self)


class Job(Record):
    """All that a run depends on besides its recipe. Runs of one job can be compared."""

    model: Source
    task: str
    data: Rows
    calibration: Rows
    batch_size: int
    length: int | None
    threads: int
    notes: tuple[Finding, ...] = ()


class Size(Record):
    """Bytes of the exported file by part, and of the original's weights as float32."""

    parts: dict[str, int]
    original_parts: dict[str, int]
    compressed_bytes: int | None = None

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    @property
    def original(self) -> int:
        return sum(self.original_parts.values())


class Latency(Record):
    """Milliseconds per call. The spread is the interquartile range; the baseline is the original in PyTorch."""

    median_ms: float
    spread_ms: float
    speedup: float
    baseline_ms: float
    baseline_spread_ms: float
    batch_size: int
    length: int
    threads: int


class Quality(Record):
    """`drop` is positive when worse, and `interval` is its 95% confidence interval.

    `divergence` is a smooth distance from the original's outputs. Every example adds to it, not only the few whose
    answer changes, so it is far less noisy than `drop`.
    """

    metric: str
    value: float | None
    baseline: float | None
    agreement: float
    drop: float
    interval: tuple[float, float]
    rows: int
    divergence: float
    others: dict[str, tuple[float, float]] = {}
    """Further metrics, each for the run and for the original."""
    changed: int | None = None
    """The rows whose answer is not the original's, where the task has answers."""

    @property
    def unit(self) -> str:
        """Of `drop`."""
        return "%" if self.metric == "perplexity" else "points"

    @property
    def figure(self) -> float:
        return self.agreement if self.value is None else self.value

    def after(self, drop: float) -> float:
        """The figure that a model which loses this much would have."""
        baseline = 100 if self.baseline is None else self.baseline
        return baseline * (1 + drop / 100) if self.unit == "%" else baseline - drop

    def change(self, drop: float) -> str:
        """As the figure moves, so a worse perplexity has a plus."""
        return f"{drop:+z.1f}%" if self.unit == "%" else f"{-drop:+z.1f}"


class Verification(Record):
    """The float export against PyTorch, at these shapes (batch size, length)."""

    shapes: tuple[tuple[int, int], ...]
    max_error: float


class Change(Record):
    """An example that the run answers differently from the original."""

    text: str
    label: str | None
    original: str
    answer: str


class Histogram(Record):
    """Counts in equal bins from `low` to `high`, and the values that quantization rounds to."""

    counts: tuple[int, ...]
    low: float
    high: float
    grid: tuple[float, ...]


class Layer(Record):
    """One linear layer or embedding table of a run. `error` is the output's, in percent, if only it is quantized."""

    name: str
    size_bytes: int
    time_ms: float
    error: float
    weights: Histogram | None = None
    activations: Histogram | None = None


class Weight(Record):
    """A linear weight that TVM found, outputs by inputs: its share of zeros, its storage, and why if that is dense."""

    name: str
    shape: tuple[int, int]
    zeros: float
    layout: str
    reason: str = ""
    transposes: int = 0
    size_bytes: int = 0


class Point(Record):
    """At one sparsity, the whole model in sparse TVM beside dense ONNX Runtime."""

    sparsity: float
    sparse_ms: float
    dense_ms: float
    speedup: float


class Trial(Record):
    """A run that a search made on its way, and the drop that it was judged to have."""

    run_id: str
    label: str
    estimated_drop: float


class Run(Record):
    """One recipe carried out on one model. What was not measured is None."""

    id: str
    created: datetime
    job: Job
    recipe: Recipe
    findings: tuple[Finding, ...] = ()
    size: Size | None = None
    latency: Latency | None = None
    quality: Quality | None = None
    verification: Verification | None = None
    changes: tuple[Change, ...] = ()
    operators: dict[str, int] = {}
    """How many nodes of each type the graph has."""
    unpruned: dict[str, tuple[int, ...]] | None = None
    """The original's heads and neurons in each layer, if structured pruning looked."""
    weights: tuple[Weight, ...] = ()
    trials: tuple[Trial, ...] = ()
    files: dict[str, int] = {}
    """The size of each file in its folder, so that damage shows."""
    untrusted: bool = False
    """It came in an archive, so a file of it that could run code is never loaded, nor is it taken for a new run."""
    stage: str | None = None
    traceback: str | None = None
    seconds: float = 0.0
    environment: dict[str, str] = {}
    folder: Path = Field(default=Path(), exclude=True)

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    @property
    def size_bytes(self) -> int | None:
        return self.size.total if self.size else None

    def require_ok(self, verb: str) -> None:
        if not self.ok:
            raise WorkbenchError(f"This run failed, so there is no model to {verb}. Its findings say why.")
        if not (self.folder / "run.json").exists():
            raise WorkbenchError(f"This run was deleted, so there is no model to {verb}. Run its recipe again.")

    def save(self, folder: str | PathLike[str]) -> Path:
        """Write a folder that runs without this package."""
        from workbench.bundle import save

        return save(self, Path(folder))

    def to_python(self) -> str:
        """The Python that makes this run again."""
        from workbench.bundle import reproduction

        return reproduction(self)

    def __repr__(self) -> str:
        from workbench.card import as_text

        return as_text(self)

    __str__ = __repr__

    def _repr_html_(self) -> str:
        from workbench.card import as_html

        return as_html(self)
