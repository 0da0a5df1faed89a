"""Scores a language model: the words behind masks, or each next token. The text is its own label."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.checkpoints import ModelFiles
from workbench.core import Change, Examples
from workbench.scoring.scorer import OutputPairs, Scored, Scorer, Tensor, kl_divergence
from workbench.scoring.summary import RowScore, share, softmax, summarise

SHOWN = 20
DRAWS = 64
DRAWN_IDS = slice(3, 3 + DRAWS)
DRAWN_LOGS = slice(3 + DRAWS, None)


def perplexity(rows: np.ndarray) -> float:
    return float(np.exp(min(700, rows[:, 2].sum() / max(rows[:, 1].sum(), 1))))


def _kl(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Return the sum over the tokens of the KL divergence, in nats: the mean log ratio at the original's draws."""
    return float((theirs[:, DRAWN_LOGS] - ours[:, DRAWN_LOGS]).mean(-1).sum())


KL = {"KL divergence": lambda rows: max(0.0, float(rows[:, 3].sum() / max(rows[:, 1].sum(), 1)))}


class Language(Scorer):
    """A token's key is the id that should be predicted there, or -1."""

    answers_per_row = 10
    tolerance = 2.0
    metrics: Any

    def trim(self, output: np.ndarray, length: int, key: Any) -> np.ndarray:
        return self._summary(output, key, None)

    def trim_beside(self, output: np.ndarray, length: int, key: Any, theirs: Callable[[], np.ndarray]) -> np.ndarray:
        return self._summary(output, key, theirs()[:, DRAWN_IDS].astype(int))

    def _summary(self, output: np.ndarray, key: np.ndarray, drawn: np.ndarray | None) -> np.ndarray:
        """Return each token's predicted id, right id and loss, and then some ids with their log-probabilities.

        Keeping all its logits would fill the disk. The ids are drawn from the original's prediction, so that they
        stand for it in the KL divergence.
        """
        asked = np.flatnonzero(key >= 0)
        logits = output[asked]
        logits -= logits.max(-1, keepdims=True)
        odds = np.exp(logits)
        total = odds.sum(-1, keepdims=True)
        places = np.arange(len(asked))
        if drawn is None:  # evenly spaced along the cumulative probability, from a seeded start
            spots = (np.arange(DRAWS) + np.random.default_rng(key[asked]).random((len(asked), 1))) / DRAWS
            rows = ((row.cumsum(dtype=float), x) for row, x in zip(odds, spots, strict=True))
            drawn = np.array([sums.searchsorted(x * sums[-1]) for sums, x in rows], int).reshape(-1, DRAWS)
        drawn = drawn[: len(asked)]
        logs = np.log(total)
        first = [logits.argmax(-1), key[asked], logs[:, 0] - logits[places, key[asked]]]
        return np.column_stack([*first, drawn, logits[places[:, None], drawn] - logs]).astype(np.float32)

    def distance(self, ours: Tensor, theirs: Tensor, mask: Tensor) -> Tensor:
        return kl_divergence(ours, theirs)[mask].mean()

    def unread(self, theirs: np.ndarray, files: ModelFiles) -> np.ndarray:
        """Return a wrong token, with the loss of an even guess."""
        guess = theirs.copy()
        even = np.log(files.config["vocab_size"])
        guess[:, 0] = -1
        guess[:, 2] = even
        guess[:, DRAWN_LOGS] = -even
        return guess

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        def score_row(index: int, ours: np.ndarray, theirs: np.ndarray) -> RowScore:
            ours = ours.astype(float)
            theirs = theirs.astype(float)
            figures = [((x[:, 0] == x[:, 1]).sum(), len(x), x[:, 2].sum(), _kl(x, theirs)) for x in (ours, theirs)]
            differ = np.flatnonzero(ours[:, 0] != theirs[:, 0])
            change = None
            if len(differ):
                columns = ours[:, 1], theirs[:, 0], ours[:, 0]
                right, before, after = (", ".join(map(files.word, ids[differ[:5]])) for ids in columns)
                change = Change(text=examples.texts[index][:300], label=right, original=before, answer=after)
            # Half the mean squared change in the loss is about the rise in log perplexity that noise brings.
            divergence = 50 * np.square(ours[:, 2] - theirs[:, 2]).sum() / max(len(ours), 1)
            return RowScore(figures[0], figures[1], len(ours) - len(differ), len(ours), divergence, change)

        return summarise((score_row(index, *pair) for index, pair in enumerate(outputs)), self.metrics | KL)

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        shares = softmax(rows[0])
        ids = np.union1d(*(np.argsort(-x[0])[:SHOWN] for x in (rows, original)))
        return {files.word(token): float(shares[token]) for token in sorted(ids, key=shares.__getitem__)}

    def pruning_signal(self, output: Tensor, mask: Tensor) -> Tensor:
        """Return the log-probability of tokens sampled from the model. Its gradients give the Fisher information."""
        import torch

        logs = output.log_softmax(-1).flatten(0, 1)
        drawn = torch.multinomial(logs.detach().exp(), 1, generator=torch.Generator().manual_seed(len(logs)))
        return logs.gather(1, drawn).view(mask.shape) * mask


class MaskedTokens(Language):
    metrics = {"masked accuracy": share}

    def trim_for_display(self, output: np.ndarray, length: int, key: Any) -> np.ndarray:
        return output[np.argmax(key != -1)]


class NextTokens(Language):
    metrics = {"perplexity": perplexity, "next-token accuracy": share}

    def trim_for_display(self, output: np.ndarray, length: int, key: Any) -> np.ndarray:
        return output[length - 1]
