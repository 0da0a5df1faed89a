"""Scores a classifier: one label for each example, or several at once."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.checkpoints import Config, ModelFiles
from workbench.checkpoints.config import label_names
from workbench.core import Change, Examples, Finding, Quality
from workbench.inputs.labels import ids
from workbench.scoring.scorer import MAX_CHANGES, OutputPairs, Scored, Scorer, Tensor
from workbench.scoring.summary import RowScore, hellinger, paired_interval, share_interval, softmax, summarise


def macro_f1(answers: np.ndarray, labels: np.ndarray) -> float:
    classes = np.union1d(answers, labels)
    found = answers == classes[:, None]
    true = labels == classes[:, None]
    return 100 * float(np.mean(2 * (found & true).sum(1) / (found.sum(1) + true.sum(1))))


def chance(answers: np.ndarray, labels: np.ndarray, classes: int) -> float:
    """Return the percentage of these answers that would be right if they were dealt out to the rows at random."""
    if len(set(labels)) == 1:  # any order is then as good as the true one, so take an even guess
        return 100 / classes
    answer_shares, label_shares = (np.bincount(x, minlength=classes) / len(x) for x in (answers, labels))
    return 100 * float(answer_shares @ label_shares)


def swapped(answers: np.ndarray, labels: np.ndarray, names: list[str]) -> list[Finding]:
    """Return a warning if the original would be far more often right with the labels given to other classes."""
    from scipy.optimize import linear_sum_assignment

    confusion = np.zeros((len(names), len(names)))
    np.add.at(confusion, (labels, answers), 1)
    rows, best = linear_sum_assignment(confusion, maximize=True)
    now = confusion.trace() / len(labels)
    then = confusion[rows, best].sum() / len(labels)
    if then - now < max(0.2, 2 / len(labels) ** 0.5):
        return []
    moves = ", ".join(f"{names[old]} as {names[new]}" for old, new in enumerate(best) if old != new and old in labels)
    message = f"The labels look swapped: the original gets {now:.0%} right, and would get {then:.0%} with {moves}."
    fix = "Map your labels to the model's under Data, with labels= or with --labels."
    return [Finding.warning("labels-swapped", message, fix)]


def _is_multi_label(config: Config) -> bool:
    return config.get("problem_type") == "multi_label_classification"


def _binary_logits(logits: np.ndarray) -> np.ndarray:
    """Return a pair of logits for each label, yes against no, so that a softmax over it gives the sigmoid."""
    return np.stack([logits, np.zeros_like(logits)], -1)


class Classes(Scorer):
    """The model gives a logit for each label."""

    maps_labels = True
    label_column = r"(gold)?(label|class|target|sentiment|category|polarity|intent)(s|id|name|text)?|y"

    def label_names(self, config: Config) -> list[str]:
        return [] if _is_multi_label(config) else label_names(config)

    def read_labels(self, cells: list[str], texts: list[str], names: list[str], mapping: Mapping[str, str]) -> Any:
        return ids(cells, names, mapping) if names else None

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        names = label_names(files.config)
        if _is_multi_label(files.config):
            return summarise((_score_label_set(*pair, names, examples.shown(i)) for i, pair in enumerate(outputs)), {})
        compared = np.array([(ours.argmax(), theirs.argmax(), hellinger(ours, theirs)) for ours, theirs in outputs])
        answers, originals = compared[:, :2].astype(int).T
        changed = np.flatnonzero(answers != originals)
        rows = len(answers)
        labels = examples.labels
        figures: dict[str, Any] = {"agreement": 100 - 100 * len(changed) / rows, "divergence": compared[:, 2].mean()}
        if labels is None:
            figures |= {"metric": "agreement", "value": None, "baseline": None, "drop": 100 * len(changed) / rows}
            figures["interval"] = share_interval(len(changed), rows)
        else:
            right = answers == labels
            was_right = originals == labels
            lost = int((was_right & ~right).sum())
            gained = int((right & ~was_right).sum())
            figures |= {"metric": "accuracy", "value": 100 * right.mean(), "baseline": 100 * was_right.mean()}
            figures |= {"drop": 100 * (lost - gained) / rows, "interval": paired_interval(lost, gained, rows)}
            figures["others"] = {"macro F1": [macro_f1(each, np.array(labels)) for each in (answers, originals)]}
        truth = originals if labels is None else np.array(labels)
        figures["chance"] = [chance(each, truth, len(names)) for each in (answers, originals)]
        changes = []
        for i in changed[:MAX_CHANGES]:
            label = names[labels[i]] if labels else None
            original = names[originals[i]]
            answer = names[answers[i]]
            changes.append(Change(text=examples.shown(i), label=label, original=original, answer=answer))
        findings = swapped(originals, np.array(labels), names) if labels and rows >= 3 * len(set(labels)) else []
        return Scored(Quality(rows=rows, changed=len(changed), **figures), changes, findings)

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        shares = softmax(_binary_logits(rows[0]))[:, 0] if _is_multi_label(files.config) else softmax(rows[0])
        return dict(zip(label_names(files.config), shares.tolist(), strict=True))

    def pruning_signal(self, output: Tensor, mask: Tensor) -> Tensor:
        """Return the margin between the two best labels: the answer changes when it crosses zero."""
        best, second = output.topk(2).values.unbind(-1)
        return best - second


def _score_label_set(ours: np.ndarray, theirs: np.ndarray, names: list[str], text: str) -> RowScore:
    answer, original = (", ".join(np.array(names)[logits > 0]) for logits in (ours, theirs))
    change = Change(text=text, label=None, original=original, answer=answer) if answer != original else None
    return RowScore((), (), change is None, 1, hellinger(_binary_logits(ours), _binary_logits(theirs)), change)
