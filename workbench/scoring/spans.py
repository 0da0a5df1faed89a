"""Scores the span of a context that a model gives as its answer to a question."""

import re
import string
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.checkpoints import ModelFiles
from workbench.core import Change, Examples
from workbench.inputs.labels import items
from workbench.inputs.questions import CONTINUED, OUTSIDE
from workbench.scoring.scorer import OutputPairs, Scored, Scorer, Tensor, kl_divergence
from workbench.scoring.summary import RowScore, hellinger, share, softmax, summarise

LONGEST_ANSWER = 30
CANDIDATES = 20


def words(answer: str) -> list[str]:
    """Return an answer's words as SQuAD compares them: without case, punctuation and articles."""
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(str.maketrans("", "", string.punctuation))).split()


def overlap(answer: str, right: str) -> float:
    ours = Counter(words(answer))
    theirs = Counter(words(right))
    return 2 * (ours & theirs).total() / (ours + theirs).total() if ours or theirs else 1.0


def spans(tokens: np.ndarray, context: str, may_abstain: bool = False) -> dict[str, float]:
    """Return answers with their probabilities, best first. A row of `tokens` is two logits and a character span."""
    starts, ends = softmax(tokens[:, :2].T)
    likeliest = [np.argsort(-shares[1:])[:CANDIDATES] + 1 for shares in (starts, ends)]
    found = {"": starts[0] * ends[0]} if may_abstain or len(tokens) == 1 else {}
    for first in likeliest[0]:
        for last in likeliest[1][(likeliest[1] >= first) & (likeliest[1] < first + LONGEST_ANSWER)]:
            if tokens[last, 3] < tokens[first, 3]:  # it would run from the end of one window into the next
                continue
            answer = context[int(tokens[first, 2]) : int(tokens[last, 3])].strip()
            found[answer] = max(found.get(answer, 0), starts[first] * ends[last])
    return dict(sorted(found.items(), key=lambda item: -item[1])) or {"": 0.0}


def joined(windows: list[np.ndarray]) -> np.ndarray:
    """Return the tokens of a context's windows, end to end.

    Most windows hold no answer, and rightly say so. So the first token is that of the window least sure of it.
    """
    no_answer = min((window[0] for window in windows), key=lambda token: token[0] + token[1])
    return np.vstack([[*no_answer[:2], *OUTSIDE], *(window[1:] for window in windows)], dtype=np.float32)


def by_context(outputs: OutputPairs) -> OutputPairs:
    """Yield one pair of outputs for each context, however many windows it was read in."""
    our_windows = []
    their_windows = []
    for ours, theirs in outputs:
        our_windows.append(ours)
        their_windows.append(theirs)
        if tuple(theirs[0, 2:]) != CONTINUED:
            yield joined(our_windows), joined(their_windows)
            our_windows = []
            their_windows = []


class Spans(Scorer):
    label_column = r"(gold)?(answer|label)(s|text)?"
    long_labels = True

    def read_labels(self, cells: list[str], texts: list[str], names: list[str], mapping: Mapping[str, str]) -> Any:
        return [[cell] if (listed := items(cell)) is None else listed for cell in cells]

    def trim(self, output: np.ndarray, length: int, key: Any) -> np.ndarray:
        """Return the logits and character spans of the first token, which means no answer, and the context's tokens."""
        return np.hstack([output[:length], key], dtype=np.float32)[(key[:, 0] >= 0) | (np.arange(length) == 0)]

    def unread(self, theirs: np.ndarray, files: ModelFiles) -> np.ndarray:
        return np.hstack([np.full_like(theirs[:, :2], -1e4), theirs[:, 2:]])

    def completed(self, outputs: OutputPairs, files: ModelFiles) -> OutputPairs:
        return by_context(super().completed(outputs, files))

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        may_abstain = not all(examples.labels or ())

        def score_row(index: int, ours: np.ndarray, theirs: np.ndarray) -> RowScore:
            context = (examples.pairs or examples.texts)[index]
            right = examples.labels and examples.labels[index]
            answer, original = (next(iter(spans(tokens, context, may_abstain))) for tokens in (ours, theirs))
            gold = right or [""]
            f1 = [max(overlap(x, y) for y in gold) for x in (answer, original)]
            exact = [any(words(x) == words(y) for y in gold) for x in (answer, original)]
            same = words(answer) == words(original)
            label = right[0] if right else None
            change = Change(text=examples.texts[index][:1000], label=label, original=original, answer=answer)
            divergence = hellinger(ours[:, :2].T, theirs[:, :2].T)
            return RowScore((f1[0], 1, exact[0]), (f1[1], 1, exact[1]), same, 1, divergence, None if same else change)

        metrics: Any = {"F1": share, "exact match": lambda rows: share(rows[:, [2, 1]])}
        marks = (score_row(index, *pair) for index, pair in enumerate(outputs))
        return summarise(marks, metrics if examples.labels else {})

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        return {answer: float(chance) for answer, chance in spans(rows[0], (asked.pairs or [""])[0]).items()}

    def pruning_signal(self, output: Tensor, mask: Tensor) -> Tensor:
        """Return the margins of the best start and the best end over the next best."""
        best, second = output.masked_fill(mask[..., None] == 0, -1e9).topk(2, dim=1).values.unbind(1)
        return super().pruning_signal(best - second, mask)

    def distance(self, ours: Tensor, theirs: Tensor, mask: Tensor) -> Tensor:
        """Compare where each model would start and end its answer, softened so that the runners-up count too."""
        return kl_divergence(*(x.mT.masked_fill(~mask[:, None], -1e4) / 2 for x in (ours, theirs))).mean()
