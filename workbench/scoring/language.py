"""Scores a language model: the words behind masks, or each next token. The text is its own label."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from workbench.checkpoints import ModelFiles
from workbench.core import Change, Examples
from workbench.scoring.scorer import OutputPairs, Scored, Scorer, Tensor, kl_divergence
from workbench.scoring.summary import RowScore, share, softmax, summarise

SHOWN = 20
DRAWS = 64

# A trimmed output has a row for each token that is asked for, with these columns.
_PREDICTED_ID = 0
_RIGHT_ID = 1
_LOSS = 2
DRAWN_IDS = slice(3, 3 + DRAWS)
DRAWN_LOGS = slice(3 + DRAWS, None)


class _Totals(NamedTuple):
    """Sums over tokens, which are an example's figures for the metrics. `share` reads the first two."""

    right: float
    tokens: float
    loss: float
    kl: float


def _totals(summary: np.ndarray, theirs: np.ndarray) -> _Totals:
    right = (summary[:, _PREDICTED_ID] == summary[:, _RIGHT_ID]).sum()
    return _Totals(right=right, tokens=len(summary), loss=summary[:, _LOSS].sum(), kl=_kl(summary, theirs))


def _summed(rows: np.ndarray) -> _Totals:
    return _Totals(*(column.sum() for column in rows.T))


def perplexity(rows: np.ndarray) -> float:
    totals = _summed(rows)
    mean_loss = totals.loss / max(totals.tokens, 1)
    return float(np.exp(min(700, mean_loss)))  # a little more would overflow


def _kl(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Return the sum over the tokens of the KL divergence, in nats: the mean log ratio at the original's draws."""
    return float((theirs[:, DRAWN_LOGS] - ours[:, DRAWN_LOGS]).mean(-1).sum())


def _mean_kl(rows: np.ndarray) -> float:
    totals = _summed(rows)
    return max(0.0, float(totals.kl / max(totals.tokens, 1)))


KL = {"KL divergence": _mean_kl}


def _draw_ids(odds: np.ndarray, seed: np.ndarray) -> np.ndarray:
    """Return DRAWS ids for each row of odds, evenly spaced along its cumulative probability from a seeded start."""
    starts = np.random.default_rng(seed).random((len(odds), 1))
    quantiles = (np.arange(DRAWS) + starts) / DRAWS  # (tokens, DRAWS)
    drawn = np.empty((len(odds), DRAWS), int)
    for token, token_odds in enumerate(odds):
        cumulative = token_odds.cumsum(dtype=float)
        drawn[token] = cumulative.searchsorted(quantiles[token] * cumulative[-1])
    return drawn


class Language(Scorer):
    """A token's key is the id that should be predicted there, or -1."""

    labels_itself = True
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
        right_ids = key[asked]
        logits = output[asked]  # (tokens, vocabulary)
        logits -= logits.max(-1, keepdims=True)
        odds = np.exp(logits)
        log_total = np.log(odds.sum(-1, keepdims=True))
        if drawn is None:
            drawn = _draw_ids(odds, seed=right_ids)
        drawn = drawn[: len(asked)]
        tokens = np.arange(len(asked))
        loss = log_total[:, 0] - logits[tokens, right_ids]
        drawn_logs = logits[tokens[:, None], drawn] - log_total
        return np.column_stack([logits.argmax(-1), right_ids, loss, drawn, drawn_logs]).astype(np.float32)

    def distance(self, ours: Tensor, theirs: Tensor, mask: Tensor) -> Tensor:
        return kl_divergence(ours, theirs)[mask].mean()

    def unread(self, theirs: np.ndarray, files: ModelFiles) -> np.ndarray:
        """Return a wrong token, with the loss of an even guess."""
        guess = theirs.copy()
        even_loss = np.log(files.config["vocab_size"])
        guess[:, _PREDICTED_ID] = -1
        guess[:, _LOSS] = even_loss
        guess[:, DRAWN_LOGS] = -even_loss
        return guess

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        def words(ids: np.ndarray) -> str:
            return ", ".join(map(files.word, ids))

        def score_row(index: int, ours: np.ndarray, theirs: np.ndarray) -> RowScore:
            ours = ours.astype(float)
            theirs = theirs.astype(float)
            differ = np.flatnonzero(ours[:, _PREDICTED_ID] != theirs[:, _PREDICTED_ID])
            change = None
            if len(differ):
                shown = differ[:5]
                change = Change(
                    text=examples.texts[index][:300],
                    label=words(ours[shown, _RIGHT_ID]),
                    original=words(theirs[shown, _PREDICTED_ID]),
                    answer=words(ours[shown, _PREDICTED_ID]),
                )
            # Half the mean squared change in the loss is about the rise in log perplexity that noise brings.
            divergence = 50 * np.square(ours[:, _LOSS] - theirs[:, _LOSS]).sum() / max(len(ours), 1)
            return RowScore(
                ours=_totals(ours, theirs),
                theirs=_totals(theirs, theirs),
                same=len(ours) - len(differ),
                out_of=len(ours),
                divergence=divergence,
                change=change,
            )

        marks = (score_row(index, *pair) for index, pair in enumerate(outputs))
        return summarise(marks, self.metrics | KL)

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        shares = softmax(rows[0])
        our_best = np.argsort(-rows[0])[:SHOWN]
        their_best = np.argsort(-original[0])[:SHOWN]
        ids = np.union1d(our_best, their_best)
        return {files.word(token): float(shares[token]) for token in sorted(ids, key=shares.__getitem__)}

    def pruning_signal(self, output: Tensor, mask: Tensor) -> Tensor:
        """Return the log-probability of tokens sampled from the model. Its gradients give the Fisher information."""
        import torch

        logs = output.log_softmax(-1).flatten(0, 1)
        generator = torch.Generator().manual_seed(len(logs))
        drawn = torch.multinomial(logs.detach().exp(), 1, generator=generator)
        return logs.gather(1, drawn).view(mask.shape) * mask


class MaskedTokens(Language):
    metrics = {"masked accuracy": share}

    def trim_for_display(self, output: np.ndarray, length: int, key: Any) -> np.ndarray:
        return output[np.argmax(key != -1)]


class NextTokens(Language):
    metrics = {"perplexity": perplexity, "next-token accuracy": share}

    def trim_for_display(self, output: np.ndarray, length: int, key: Any) -> np.ndarray:
        return output[length - 1]
