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
    found = answers == classes[:, None]  # (classes, rows)
    true = labels == classes[:, None]
    f1_by_class = 2 * (found & true).sum(1) / (found.sum(1) + true.sum(1))
    return 100 * float(np.mean(f1_by_class))


def chance(answers: np.ndarray, labels: np.ndarray, classes: int) -> float:
    """Return the percentage of these answers that would be right if they were dealt out to the rows at random."""
    if len(set(labels)) == 1:  # any order is then as good as the true one, so take an even guess
        return 100 / classes
    answer_shares = np.bincount(answers, minlength=classes) / len(answers)
    label_shares = np.bincount(labels, minlength=classes) / len(labels)
    return 100 * float(answer_shares @ label_shares)


def swapped(answers: np.ndarray, labels: np.ndarray, names: list[str]) -> list[Finding]:
    """Return a warning if the original would be far more often right with the labels given to other classes."""
    from scipy.optimize import linear_sum_assignment

    confusion = np.zeros((len(names), len(names)))
    np.add.at(confusion, (labels, answers), 1)
    rows, best = linear_sum_assignment(confusion, maximize=True)
    accuracy = confusion.trace() / len(labels)
    best_accuracy = confusion[rows, best].sum() / len(labels)
    if best_accuracy - accuracy < max(0.2, 2 / len(labels) ** 0.5):
        return []
    moves = ", ".join(f"{names[old]} as {names[new]}" for old, new in enumerate(best) if old != new and old in labels)
    message = (
        f"The labels look swapped: the original gets {accuracy:.0%} right, "
        f"and would get {best_accuracy:.0%} with {moves}."
    )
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
            marks = (
                _score_label_set(ours, theirs, names, examples.shown(row)) for row, (ours, theirs) in enumerate(outputs)
            )
            return summarise(marks, {})

        answers, originals, divergences = best_labels(outputs)
        changed = np.flatnonzero(answers != originals)
        rows = len(answers)
        labels = examples.labels
        if labels is None:
            truth = originals
            figures = agreement_figures(len(changed), rows)
        else:
            truth = np.array(labels)
            figures = accuracy_figures(answers, originals, truth)
        quality = Quality(
            rows=rows,
            changed=len(changed),
            agreement=100 - 100 * len(changed) / rows,
            divergence=divergences.mean(),
            chance=(chance(answers, truth, len(names)), chance(originals, truth, len(names))),
            **figures,
        )

        changes = []
        for row in changed[:MAX_CHANGES]:
            label = names[labels[row]] if labels else None
            original = names[originals[row]]
            answer = names[answers[row]]
            changes.append(
                Change(text=examples.shown(row), label=label, original=original, answer=answer, row=int(row))
            )
        findings = []
        if labels and rows >= 3 * len(set(labels)):
            findings = swapped(originals, truth, names)
        return Scored(quality, changes, findings)

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        shares = softmax(_binary_logits(rows[0]))[:, 0] if _is_multi_label(files.config) else softmax(rows[0])
        return dict(zip(label_names(files.config), shares.tolist(), strict=True))

    def pruning_signal(self, output: Tensor, mask: Tensor) -> Tensor:
        """Return the margin between the two best labels: the answer changes when it crosses zero."""
        best, second = output.topk(2).values.unbind(-1)
        return best - second


def best_labels(outputs: OutputPairs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, for each row, the run's answer, the original's answer, and how far apart their probabilities are."""
    answers = []
    originals = []
    divergences = []
    for ours, theirs in outputs:
        answers.append(ours.argmax())
        originals.append(theirs.argmax())
        divergences.append(hellinger(ours, theirs))
    return np.array(answers), np.array(originals), np.array(divergences)


def agreement_figures(changed: int, rows: int) -> dict[str, Any]:
    """Return the figures for data with no labels, where every changed answer counts as a loss."""
    return {
        "metric": "agreement",
        "value": None,
        "baseline": None,
        "drop": 100 * changed / rows,
        "interval": share_interval(changed, rows),
    }


def accuracy_figures(answers: np.ndarray, originals: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    right = answers == labels
    was_right = originals == labels
    lost = int((was_right & ~right).sum())
    gained = int((right & ~was_right).sum())
    return {
        "metric": "accuracy",
        "value": 100 * right.mean(),
        "baseline": 100 * was_right.mean(),
        "drop": 100 * (lost - gained) / len(answers),
        "interval": paired_interval(lost, gained, len(answers)),
        "others": {"macro F1": (macro_f1(answers, labels), macro_f1(originals, labels))},
    }


def _score_label_set(ours: np.ndarray, theirs: np.ndarray, names: list[str], text: str) -> RowScore:
    answer = ", ".join(np.array(names)[ours > 0])
    original = ", ".join(np.array(names)[theirs > 0])
    same = answer == original
    change = None if same else Change(text=text, label=None, original=original, answer=answer)
    divergence = hellinger(_binary_logits(ours), _binary_logits(theirs))
    return RowScore(ours=(), theirs=(), same=same, out_of=1, divergence=divergence, change=change)
