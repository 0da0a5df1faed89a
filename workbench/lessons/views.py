"""Tables and plots that a lesson shows without sliders."""

from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from pathlib import Path

import numpy as np

from workbench.bench import Bench
from workbench.core import TraceRecord, WorkbenchError
from workbench.core.card import html_table
from workbench.data import SAMPLES
from workbench.lessons.feedback import MEASURED, SKIPPED, Answer, Unanswered, Verdict, progress
from workbench.ui.figures import BLUE, ORANGE, figure, sparing_memory, to_svg
from workbench.workspace import Run


@dataclass(frozen=True, repr=False)
class View:
    caption: str
    html: str

    def __repr__(self) -> str:
        return self.caption

    def _repr_html_(self) -> str:
        return f'<div style="max-width:720px"><b>{escape(self.caption)}</b>{self.html}</div>'


def answers(bench: Bench, **runs: Run) -> View:
    """Return a table of the bundled pictures, with the likeliest label by the original and by each named run."""
    from workbench.inputs.picture_files import thumbnail

    def likeliest(shares: dict[str, float]) -> str:
        name = max(shares, key=shares.__getitem__)
        return f"{name.partition(',')[0]}, {shares[name]:.0%}"

    paths: list[Path] = sorted((SAMPLES / "pictures-evaluation").iterdir())
    by_run = [[bench.predict(run, str(path), progress=progress) for path in paths] for run in runs.values()]
    progress("")
    rows = [
        ["", likeliest(row[0]["original"]), *(likeliest(x["run"]) for x in row)] for row in zip(*by_run, strict=True)
    ]
    pictures = [thumbnail(path.name, path.read_bytes()) for path in paths]
    table = html_table(["picture", "original", *runs], rows, pictures)
    return View("Each model's likeliest label, and how sure of it the model is.", table)


@sparing_memory
def _falling(steps: np.ndarray, losses: np.ndarray, unit: str) -> str:
    with figure(7, 2.2) as drawing:
        axes = drawing.subplots()
        axes.plot(steps, losses, color=BLUE)
        axes.set(xlabel=unit, ylabel="loss", ylim=(0, None))
        return to_svg(drawing)


def loss_curve(run: Run) -> View:
    """Return the plot of a distillation's loss."""
    training = run.training
    if not training:
        raise WorkbenchError("This run was not distilled. Give its recipe distill_tokens.")
    tokens, losses = np.array(training.curve).T
    caption = f"On text that it did not train on, the loss went from {training.before:.3g} to {training.after:.3g}."
    return View(caption, _falling(tokens, losses, "tokens trained on"))


def train_layer(step: Callable[..., np.ndarray], x: np.ndarray, weight: np.ndarray, steps: int = 100) -> View | Verdict:
    """Cut every second input of a layer, and plot its loss while `step` trains it to give the whole layer's output."""
    kept = x[:, ::2].copy()
    wanted = x @ weight.T
    student = weight[:, ::2].copy()
    rate = len(x) / float(np.linalg.norm(kept, 2)) ** 2  # twice this rate would overshoot
    losses = []
    try:
        for _ in range(steps):
            losses.append(np.square(kept @ student.T - wanted).mean())
            student = Answer(step)(student, kept, wanted, rate)
    except Unanswered:
        return Verdict(SKIPPED)
    except Exception as error:
        return Verdict(f"Your function led to {type(error).__name__}: {error}", False)
    caption = f"In {steps} of your steps, the loss went from {losses[0]:.3g} to {losses[-1]:.3g}."
    MEASURED["training one layer"] = caption
    return View(caption, _falling(np.arange(steps), np.array(losses), "steps"))


@sparing_memory
def _by_layer(built_up: list[float], added: list[float]) -> str:
    with figure(7, 2.2) as drawing:
        axes = drawing.subplots()
        axes.plot(built_up, color=BLUE, label="built_up: the error as the file runs")
        axes.bar(range(len(added)), added, color=ORANGE, label="added: the error if its input is right")
        axes.set(xlabel="the layer's place in trace.layers", ylabel="error, %")
        drawing.legend(loc="outside lower right", ncols=2)
        return to_svg(drawing)


def errors(trace: TraceRecord) -> View:
    """Return the plot of a trace's two errors at each layer, without its verdict."""
    plot = _by_layer([layer.built_up for layer in trace.layers], [layer.added for layer in trace.layers])
    return View(f"The errors at the {len(trace.layers)} layers of {Path(trace.subject).name}.", plot)
