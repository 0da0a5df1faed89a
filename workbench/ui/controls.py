"""The Compress panel, which makes a recipe."""

from contextlib import suppress
from html import escape
from typing import Any

import ipywidgets as w
import traitlets

from workbench.checkpoints import Config
from workbench.core import Recipe, WorkbenchError
from workbench.generation import cache
from workbench.pipeline.defaults import safe_sparsity
from workbench.pipeline.transforms import TRANSFORMS
from workbench.pipeline.transforms.distilling import Distillation
from workbench.pipeline.transforms.narrowing import Narrowing, hidden_width, obstacle
from workbench.targets import TARGETS
from workbench.tasks import ANY_MODEL, find_task
from workbench.ui.widgets import heading, hint, on_change, show, styled

QUANTIZE = {
    "int8-dynamic": ("INT8 dynamic", "8-bit weights; a scale is found for each token."),
    "int8-static": ("INT8 static", "8-bit weights; input ranges fixed in advance."),
    "int4-weights": ("INT4 weights", "The smallest file, and the fastest to write text."),
    "fp16": ("FP16", "Half the size, at the same speed."),
}
EMBEDDINGS = {"Same as the weights": "auto", "FP32": "fp32", "FP16": "fp16", "INT8": "int8", "INT4": "int4"}
ROUNDING = {"As suits the model": "auto", "Compensated": "compensated", "Nearest": "nearest"}
BLOCKS = {f"{height}x{width}": (height, width) for height, width in ((16, 1), (8, 1), (16, 16), (32, 32), (1, 1))}
INT8 = ("int8-dynamic", "int8-static")


class Choice(w.VBox):
    """A tick box, the kinds that it turns on, and a line on the chosen one."""

    def __init__(self, label: str, kinds: dict[str, tuple[str, str]], on: bool, off: str) -> None:
        self._kinds = kinds
        self._off = off
        self.on = styled(w.Checkbox(on, description=label, indent=False), "toggle")
        self.kind = w.Dropdown(options=[(name, kind) for kind, (name, _) in kinds.items()], tooltip=f"{label} how")
        self.about = hint()
        super().__init__([w.HBox([self.on, self.kind]), self.about])

    @property
    def value(self) -> Any:
        return self.kind.value if self.on.value else "none"

    def update(self) -> None:
        self.kind.disabled = not self.on.value
        self.about.value = self._kinds[self.value][1] if self.value in self._kinds else self._off


class Option(w.VBox):
    """A control that applies only sometimes, and says why when it does not."""

    def __init__(self, control: Any, about: str, reason: str = "") -> None:
        self.control = control
        self._about = about
        self._reason = reason
        self.about = hint(about)
        super().__init__([control, self.about])

    def enable(self, applies: bool) -> None:
        self.control.disabled = not applies
        self.about.value = self._about if applies else self._reason


class Amount(w.VBox):
    """A tick box and the number that it turns on, with a line on what it does or on why it cannot be used."""

    def __init__(self, label: str, number: w.BoundedIntText, about: str) -> None:
        self.on = styled(w.Checkbox(False, description=label, indent=False), "toggle")
        self.number = styled(number, "number")
        self._about = about
        self.about = hint(about)
        super().__init__([w.HBox([self.on, self.number]), self.about])

    @property
    def value(self) -> int | None:
        return None if self.number.disabled else self.number.value

    def update(self, obstacle: str | None) -> None:
        self.on.disabled = bool(obstacle)
        self.number.disabled = bool(obstacle) or not self.on.value
        self.about.value = escape(obstacle or self._about)


def offer(dropdown: w.Dropdown, choices: dict[str, str], target: str) -> bool:
    """Fill the dropdown with the choices that the target takes, and return whether any were left out."""
    options = tuple((name, value) for name, value in choices.items() if TARGETS[target].takes(value))
    if options != dropdown.options:
        chosen = dropdown.value
        dropdown.options = options
        dropdown.value = chosen if chosen in dict(options).values() else options[0][1]
    return len(options) < len(choices)


def _checkbox(label: str) -> w.Checkbox:
    return w.Checkbox(True, description=label, indent=False)


class Controls(w.VBox):
    keep_float: Any = traitlets.Tuple()

    def __init__(self) -> None:
        self.quantize = Choice("Quantize", QUANTIZE, True, "Store weights in fewer bits.")
        transforms = {each.name: (each.name.capitalize(), each.about) for each in TRANSFORMS if each.name}
        self.prune = Choice("Prune", transforms, False, "Remove the weights that matter least.")
        self.sparsity = w.FloatSlider(0.5, min=0.01, max=0.95, step=0.01, readout_format=".0%", description="Sparsity")
        width = w.BoundedIntText(384, min=8, max=16_384, step=32, description="to width")
        tokens = w.BoundedIntText(200_000, min=1, max=10**10, step=1, description="on tokens")
        self.width = Amount("Narrow", width, Narrowing.about)
        self.distill = Amount("Distil", tokens, Distillation.about)
        self._cannot_narrow: str | None = None
        rounding = w.Dropdown(options=ROUNDING, description="Rounding")
        self.rounding = Option(rounding, "Compensated loses far less. Language models get it by default.")
        self.cache = Option(_checkbox("Key-value cache"), "Lets it write text.", "It needs ONNX, with no fixed length.")
        self._writes = False
        self._task = ANY_MODEL
        self._starting_sparsity = self.sparsity.value
        self.embeddings = w.Dropdown(options=EMBEDDINGS, description="Embedding")
        self.floats = hint()
        self.tables = hint("The precision of the table of word vectors.")
        unavailable = {name: target.unavailable() for name, target in TARGETS.items()}
        self._why_unavailable = "".join(f" {reason}" for reason in unavailable.values() if reason)
        targets = [(target.title, name) for name, target in TARGETS.items() if not unavailable[name]]
        self.target = w.Dropdown(options=targets, description="Target")
        self.about_target = hint()
        self.about_lengths = hint()
        self.lengths = w.Text(description="Lengths", placeholder="any", continuous_update=False)
        methods = {"Min and max": "minmax", "95th percentile": "percentile"}
        only_int8 = "Applies to INT8 only."
        only_static = "The calibration method applies to static INT8 only."
        method = w.Dropdown(options=methods, description="Range")
        self.options = {
            "per_channel": Option(_checkbox("Per-channel scales"), "One scale for each output of a layer.", only_int8),
            "reduce_range": Option(_checkbox("Reduced range"), "7-bit weights, which are right on any CPU.", only_int8),
            "smooth": Option(_checkbox("Smooth outliers"), "Shrinks very large inputs before rounding.", only_int8),
            "calibration_method": Option(method, "The calibration method: what a fixed scale covers.", only_static),
            "fuse": Option(
                _checkbox("Fuse the graph"), "Simplifies attention and skips unused work.", "Applies to ONNX only."
            ),
        }
        block = w.Dropdown(options=BLOCKS, description="Block")
        only_block = "The block shape applies to block pruning only."
        self.block = Option(block, "Outputs by inputs. TVM is fastest on 16x1.", only_block)
        self.options["block"] = self.block
        self.advanced = [*self.options.values(), self.lengths, self.about_lengths]
        quantizing = [self.quantize, self.rounding, self.embeddings, self.tables, self.floats]
        super().__init__(
            [heading("Compress"), *quantizing, self.prune, self.sparsity, self.width, self.distill, self.cache]
        )
        on_change(self.update, self.quantize.on, self.quantize.kind, self.prune.on, self.prune.kind, self.target)
        on_change(self.update, self.width.on, self.distill.on, self.lengths)
        self.observe(lambda _: self.update(), "keep_float")
        self.update()

    def follow_model(self, config: Config | None, task: str | None) -> None:
        """Offer narrowing only where it works. `config` is None for a model that has not been downloaded yet."""
        self._writes = False
        self._cannot_narrow = None
        whole = hidden_width(config or {})
        self._task = ANY_MODEL
        with suppress(WorkbenchError):  # a run explains what is wrong with such a model
            if config is not None:
                found = find_task(config, "", task) if config else ANY_MODEL
                self._task = found
                self._cannot_narrow = obstacle(config, found)
                self._writes = not cache.obstacle(config, found)
        if (whole or 16_384) != self.width.number.max:
            self.width.number.max = max(8, whole or 16_384)
            self.width.number.value = whole // 2 or self.width.number.value
        self.update()

    def update(self) -> None:
        target = self.target.value
        kinds = {name: kind for kind, (name, _) in QUANTIZE.items()}
        lacking = offer(self.quantize.kind, kinds, target) | offer(self.embeddings, EMBEDDINGS, target)
        limits = " Dynamic INT8 only." if lacking else ""
        self.about_target.value = escape(TARGETS[target].about + limits + self._why_unavailable)
        pads = TARGETS[target].max_lengths > 1
        self.lengths.placeholder = "from the data" if pads else "any"
        self.about_lengths.value = (
            "Tokens to compile for, such as 32, 128." if pads else "Export for this fixed number of tokens only."
        )
        self.block.enable(self.prune.value == "block")
        self.quantize.update()
        self.prune.update()
        self.options["fuse"].enable(target == "onnx")
        self._start_sparsity()
        self.sparsity.disabled = self.prune.value == "none"
        show(self.sparsity, not self.sparsity.disabled)
        self.width.update(self._cannot_narrow)
        show(self.width, not self._writes)  # no such model can be narrowed, and the cache takes the room
        show(self.cache, self._writes)
        self.cache.enable(self._writes and target == "onnx" and not self.lengths.value.strip())
        show(self.rounding, self.quantize.value == "int4-weights")
        smaller = self.prune.on.value or self.width.value
        self.distill.update(None if smaller else "Wins back what pruning or narrowing loses.")
        for name in ("per_channel", "reduce_range", "smooth"):
            self.options[name].enable(self.quantize.value in INT8)
        self.options["calibration_method"].enable(self.quantize.value == "int8-static")
        self.floats.value = f"{len(self.keep_float)} layers stay in float, as ticked under Layers."
        show(self.floats, self.keep_float)

    def _start_sparsity(self) -> None:
        """Move the slider to a value that this kind of model survives, unless the user has moved it."""
        untouched = self.sparsity.value == self._starting_sparsity
        self._starting_sparsity = safe_sparsity(self._task, self.prune.kind.value)
        if untouched:
            self.sparsity.value = self._starting_sparsity

    def for_search_too(self) -> dict[str, Any]:
        """Return the choices that a search follows as well. Unless it is unticked, a model gets a cache if it can."""
        return {"kv_cache": None if self.cache.control.value else False}

    def recipe(self) -> Recipe:
        return Recipe(
            target=self.target.value,
            lengths=self.lengths.value.replace(",", " ").split(),
            quantize=self.quantize.value,
            embeddings=self.embeddings.value,
            prune=self.prune.value,
            sparsity=None if self.sparsity.disabled else round(self.sparsity.value, 2),
            width=self.width.value,
            distill_tokens=self.distill.value or 0,
            keep_float=self.keep_float,
            rounding=self.rounding.control.value if self.quantize.value == "int4-weights" else "auto",
            **self.for_search_too(),
            **{name: option.control.value for name, option in self.options.items() if not option.control.disabled},
        )
