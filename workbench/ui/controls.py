"""The Compress panel, which makes a recipe."""

from collections.abc import Callable
from contextlib import suppress
from html import escape
from typing import Any

import ipywidgets as w
import traitlets

from workbench.checkpoints import Config
from workbench.core import Recipe, WorkbenchError
from workbench.engine import machine
from workbench.generation import cache
from workbench.pipeline import cascading
from workbench.pipeline.defaults import safe_sparsity
from workbench.pipeline.loading import ONLY_QUANTIZED
from workbench.pipeline.transforms import TRANSFORMS, merging
from workbench.pipeline.transforms.distilling import Distillation
from workbench.pipeline.transforms.narrowing import Narrowing, hidden_width, obstacle
from workbench.targets import TARGETS
from workbench.tasks import ANY_MODEL, find_task
from workbench.ui.widgets import button, heading, hint, on_change, show, styled

QUANTIZE = {
    "int8-dynamic": ("INT8 dynamic", "8-bit weights; a scale is found for each token."),
    "int8-static": ("INT8 static", "8-bit weights; input ranges fixed in advance."),
    "int4-weights": ("INT4 weights", "The smallest file, and the fastest to write text."),
    "fp16": ("FP16", "Half the size, at the same speed."),
}
EMBEDDINGS = {"Same as the weights": "auto"} | {kind.upper(): kind for kind in ("fp32", "fp16", "int8", "int4", "int2")}
ROUNDING = {"As suits the model": "auto", "Compensated": "compensated", "Nearest": "nearest"}
BLOCKS = {f"{height}x{width}": (height, width) for height, width in ((16, 1), (8, 1), (16, 16), (32, 32), (1, 1))}
SLOW_INT8 = "This CPU has no INT8 instructions (VNNI), so INT8 in this format is far slower than the original."
NEEDS_ONNX = "It needs ONNX, with no fixed length."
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
        return self.kind.value if self.on.value and not self.on.disabled else "none"

    def update(self, obstacle: str | None = None) -> None:
        self.on.disabled = bool(obstacle)
        self.kind.disabled = bool(obstacle) or not self.on.value
        self.about.value = obstacle or (self._kinds[self.value][1] if self.value in self._kinds else self._off)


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


class Offer:
    """Keeps a dropdown to what the target takes. A choice that one target refuses comes back with the next."""

    def __init__(self, dropdown: w.Dropdown, choices: dict[str, str]) -> None:
        self._dropdown = dropdown
        self._choices = choices
        self._refused: str | None = None
        dropdown.observe(lambda _: setattr(self, "_refused", None), "value")

    def fit(self, target: str) -> bool:
        """Offer the choices that the target takes, and return whether any were left out."""
        dropdown = self._dropdown
        options = tuple((name, value) for name, value in self._choices.items() if TARGETS[target].takes(value))
        if options != dropdown.options:
            wanted = self._refused or dropdown.value
            is_taken = wanted in dict(options).values()
            dropdown.options = options
            dropdown.value = wanted if is_taken else options[0][1]
            self._refused = None if is_taken else wanted
        return len(options) < len(self._choices)


def _checkbox(label: str) -> w.Checkbox:
    return w.Checkbox(True, description=label, indent=False)


class Controls(w.VBox):
    keep_float: Any = traitlets.Tuple()

    def __init__(self, clear_floats: Callable[[], object]) -> None:
        self.quantize = Choice("Quantize", QUANTIZE, True, "Store weights in fewer bits.")
        transforms = {each.name: (each.name.capitalize(), each.about) for each in TRANSFORMS if each.name}
        self.prune = Choice("Prune", transforms, False, "Remove the weights that matter least.")
        self.sparsity = w.FloatSlider(0.5, min=0.01, max=0.95, step=0.01, readout_format=".0%", description="Sparsity")
        width = w.BoundedIntText(384, min=8, max=16_384, step=32, description="to width")
        tokens = w.BoundedIntText(200_000, min=1, max=10**10, step=1, description="on tokens")
        self.width = Amount("Narrow", width, Narrowing.about)
        self.distill = Amount("Distil", tokens, Distillation.about)
        patches = w.BoundedIntText(8, min=1, max=4096, description="per layer")
        self.merge = Amount("Merge", patches, merging.PatchMerging.about)
        self._cannot_merge: str | None = None
        share = w.BoundedIntText(50, min=1, max=99, step=5, description="% of texts")
        self.cascade = Amount("Cascade", share, cascading.ABOUT)
        self._cannot_narrow: str | None = None
        self._cannot_cascade: str | None = None
        rounding = w.Dropdown(options=ROUNDING, description="Rounding")
        self.rounding = Option(rounding, "Compensated loses far less than nearest.")
        self.cache = Option(_checkbox("Key-value cache"), "Lets a language model write text.", NEEDS_ONNX)
        self._writes: bool | None = False
        """Whether the model writes text, or None if that is not known before it is downloaded."""
        self._reads_pictures = False
        self._task = ANY_MODEL
        self._starting_sparsity = self.sparsity.value
        self.embeddings = w.Dropdown(options=EMBEDDINGS, description="Embedding")
        self.floats = styled(hint(), "beside")
        self.clear_floats = button("Untick", "Quantize every layer again", clear_floats)
        self._floats_row = w.HBox([self.floats, self.clear_floats])
        kinds = {name: kind for kind, (name, _) in QUANTIZE.items()}
        self._offers = [Offer(self.quantize.kind, kinds), Offer(self.embeddings, EMBEDDINGS)]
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
        quantizing = [self.quantize, self.rounding, self.embeddings, self.tables, self._floats_row]
        shrinking = [self.prune, self.sparsity, self.width, self.merge, self.distill]
        super().__init__([heading("Compress"), *quantizing, *shrinking, self.cache, self.cascade])
        self.by_name = {
            "target": self.target,
            "quantize": self.quantize.on,
            "quantize how": self.quantize.kind,
            "rounding": rounding,
            "embeddings": self.embeddings,
            "prune": self.prune.on,
            "prune how": self.prune.kind,
            "sparsity": self.sparsity,
            "narrow": self.width.on,
            "width": width,
            "distil": self.distill.on,
            "tokens": tokens,
            "merge": self.merge.on,
            "patches": patches,
            "cascade": self.cascade.on,
            "share": share,
            "cache": self.cache.control,
            "lengths": self.lengths,
            **{name: option.control for name, option in self.options.items()},
        }
        """Every control of the recipe. One that limits another comes before it."""
        on_change(self.update, self.quantize.on, self.quantize.kind, self.prune.on, self.prune.kind, self.target)
        on_change(self.update, self.width.on, self.distill.on, self.merge.on, self.cascade.on, self.lengths)
        self.observe(lambda _: self.update(), "keep_float")
        self.update()

    def follow_model(self, config: Config | None, task: str | None, kind: str | None = None) -> None:
        """Offer only what suits the model. Until it is downloaded, `config` is None and at most its `kind` is known."""
        self._writes = None if config is None and kind is None else kind == "writes"
        self._reads_pictures = kind == "pictures"
        self._cannot_narrow = self._cannot_cascade = self._cannot_merge = None
        whole = hidden_width(config or {})
        self._task = ANY_MODEL
        with suppress(WorkbenchError):  # a run explains what is wrong with such a model
            if config is not None:
                found = find_task(config, "", task) if config else ANY_MODEL
                self._task = found
                self._cannot_narrow = obstacle(config, found)
                self._cannot_cascade = cascading.obstacle(config, found)
                self._cannot_merge = merging.obstacle(config, found)
                self._writes = not cache.obstacle(config, found)
                self._reads_pictures = found.reader.folder == "pictures"
        if (whole or 16_384) != self.width.number.max:
            self.width.number.max = max(8, whole or 16_384)
            self.width.number.value = whole // 2 or self.width.number.value
        self.update()

    def update(self) -> None:
        obstacle = ONLY_QUANTIZED if self._task.head.has_parts else None
        self.target.disabled = self.lengths.disabled = self.rounding.control.disabled = bool(obstacle)
        if obstacle:
            self.target.value = "onnx"
            self.lengths.value = ""
            self.rounding.control.value = "auto"
        self.prune.update(obstacle)
        target = self.target.value
        lacking = [offer.fit(target) for offer in self._offers]
        about = TARGETS[target].about + (" Dynamic INT8 only." if any(lacking) else "") + self._why_unavailable
        is_slow = target == "torch-export" and self.quantize.value in INT8 and not machine.has_int8_instructions()
        self.about_target.value = escape(about) + (f" <b>{SLOW_INT8}</b>" if is_slow else "")
        pads = TARGETS[target].max_lengths > 1
        self.lengths.placeholder = "from the data" if pads else "any"
        self.about_lengths.value = (
            "Tokens to compile for, such as 32, 128." if pads else "Export for this fixed number of tokens only."
        )
        self.block.enable(self.prune.value == "block")
        self.quantize.update()
        self.options["fuse"].enable(target == "onnx")
        self._start_sparsity()
        self.sparsity.disabled = self.prune.value == "none"
        show(self.sparsity, not self.sparsity.disabled)
        self.width.update(self._cannot_narrow)
        show(self.width, not self._writes)  # no such model can be narrowed, and the cache takes the room
        self.merge.update(self._cannot_merge)
        show(self.merge, self._reads_pictures)
        show(self.cache, self._writes is not False)
        show(self.embeddings, not self._reads_pictures)
        show(self.tables, not self._reads_pictures)
        at_any_shape = target == "onnx" and not self.lengths.value.strip()
        self.cache.enable(at_any_shape)
        self.cascade.update(self._cannot_cascade or (None if at_any_shape else NEEDS_ONNX))
        show(self.rounding, self.quantize.value == "int4-weights")
        smaller = self.prune.value != "none" or self.width.value
        self.distill.update(None if smaller else "Wins back what pruning or narrowing loses.")
        for name in ("per_channel", "reduce_range", "smooth"):
            self.options[name].enable(self.quantize.value in INT8)
        self.options["calibration_method"].enable(self.quantize.value == "int8-static")
        count = len(self.keep_float)
        self.floats.value = "1 ticked layer stays in float." if count == 1 else f"{count} ticked layers stay in float."
        show(self._floats_row, count)

    def _start_sparsity(self) -> None:
        """Move the slider to a value that this kind of model survives, unless the user has moved it."""
        untouched = self.sparsity.value == self._starting_sparsity
        self._starting_sparsity = safe_sparsity(self._task, self.prune.kind.value)
        if untouched:
            self.sparsity.value = self._starting_sparsity

    @property
    def takes_prefix(self) -> bool:
        return self._task.reader.takes_prefix

    def for_search_too(self) -> dict[str, Any]:
        """Return the choices that a search follows as well. Unless it is unticked, a model gets a cache if it can."""
        return {"kv_cache": None if self.cache.control.value or self._writes is False else False}

    def recipe(self) -> Recipe:
        return Recipe(
            target=self.target.value,
            lengths=self.lengths.value.replace(",", " ").split(),
            quantize=self.quantize.value,
            embeddings="auto" if self._reads_pictures else self.embeddings.value,
            prune=self.prune.value,
            sparsity=None if self.sparsity.disabled else round(self.sparsity.value, 2),
            width=self.width.value,
            distill_tokens=self.distill.value or 0,
            merge_patches=(self._reads_pictures and self.merge.value) or 0,
            cascade=(self.cascade.value or 0) / 100,
            keep_float=self.keep_float,
            rounding=self.rounding.control.value if self.quantize.value == "int4-weights" else "auto",
            **self.for_search_too(),
            **{name: option.control.value for name, option in self.options.items() if not option.control.disabled},
        )
