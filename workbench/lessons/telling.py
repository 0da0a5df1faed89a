"""What a lesson says to the student."""

from dataclasses import dataclass
from html import escape

from workbench.card import COLOURS
from workbench.targets import TARGETS


@dataclass(frozen=True)
class Verdict:
    text: str
    right: bool | None = None

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        colour = {True: "var(--jp-success-color1,green)", False: COLOURS["warning"], None: COLOURS["info"]}[self.right]
        style = f"border-left:4px solid {colour};padding:2px 8px;white-space:pre-wrap"
        return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{escape(self.text)}</div>'


def reveal(guess: object, measured: float, unit: str) -> Verdict:
    said = "You made no prediction" if guess is None else f"You predicted {guess}"
    return Verdict(f"{said}. Measured here: {measured:.3g} {unit}.")


def progress(stage: str, fraction: float | None = None) -> None:
    """For `progress=`: one line that is written over, and left empty at the end."""
    print(f"\r{'' if stage.endswith('Saving the run') else stage[:100]:<100}", end="", flush=True)


def tvm_or_reason() -> bool:
    """Whether TVM can be used here. If it cannot, this prints why."""
    if reason := TARGETS["tvm"].unavailable():
        print(f"This part is skipped. {reason}")
    return not reason
