"""Text classification: one label for a text or a pair of texts."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from workbench.measure.intervals import paired_interval, share_interval
from workbench.run import Change, Quality
from workbench.tasks.base import Config, Task
from workbench.tasks.examples import Examples

if TYPE_CHECKING:
    import torch

MAX_CHANGES = 500
TEMPERATURE = 2.0


def _softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits.astype(float) - logits.max())
    return odds / odds.sum()


def _divergence(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The squared Hellinger distance, from 0 to 100. Softened, so that even a sure answer shows how sure it is."""
    return 50 * float(np.square(_softmax(ours / TEMPERATURE) ** 0.5 - _softmax(theirs / TEMPERATURE) ** 0.5).sum())


class Classification(Task):
    name = "text-classification"
    auto_class = "AutoModelForSequenceClassification"
    output = "logits"

    def recognises(self, config: Config) -> bool:
        return any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())

    def can_score(self, config: Config) -> bool:
        return len(self.label_names(config)) > 1 and config.get("problem_type") in (None, "single_label_classification")

    def label_names(self, config: Config) -> list[str]:
        names = config.get("id2label") or {i: f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
        return [str(names[key]) for key in sorted(names, key=int)]

    def score(
        self, outputs: Iterable[tuple[np.ndarray, np.ndarray]], examples: Examples, config: Config
    ) -> tuple[Quality, list[Change]]:
        compared = np.array([(ours.argmax(), theirs.argmax(), _divergence(ours, theirs)) for ours, theirs in outputs])
        answers, originals = compared[:, :2].astype(int).T
        changed = np.flatnonzero(answers != originals)
        rows, labels, names = len(answers), examples.labels, self.label_names(config)
        agreement = 100 - 100 * len(changed) / rows
        if labels is None:
            metric, value, baseline = "agreement", None, None
            drop, interval = 100 - agreement, share_interval(len(changed), rows)
        else:
            right, was_right = answers == labels, originals == labels
            metric, value, baseline = "accuracy", 100 * right.mean(), 100 * was_right.mean()
            lost, gained = int((was_right & ~right).sum()), int((right & ~was_right).sum())
            drop, interval = 100 * (lost - gained) / rows, paired_interval(lost, gained, rows)
        quality = Quality(
            metric=metric,
            value=value,
            baseline=baseline,
            agreement=agreement,
            drop=drop,
            interval=interval,
            rows=rows,
            divergence=compared[:, 2].mean(),
        )
        return quality, [
            Change(
                text=examples.texts[i][:1000] + (f" | {examples.pairs[i][:1000]}" if examples.pairs else ""),
                label=names[labels[i]] if labels else None,
                original=names[originals[i]],
                answer=names[answers[i]],
            )
            for i in changed[:MAX_CHANGES]
        ]

    def describe(self, output: np.ndarray, original: np.ndarray, config: Config) -> dict[str, float]:
        return dict(zip(self.label_names(config), _softmax(output).tolist(), strict=True))

    def signal(self, output: "torch.Tensor", mask: "torch.Tensor") -> "torch.Tensor":
        """The margin between the two best labels: the answer changes when it crosses zero."""
        best, second = output.topk(2).values.unbind(-1)
        return best - second
