"""Language models: the words behind masks, and each next token. The text is its own label."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np

from workbench.core import Change, Examples, Finding, Source
from workbench.tasks.base import ModelFiles, Original, OutputPairs, Scored, Tensor, kl_divergence
from workbench.tasks.config import Config
from workbench.tasks.inputs import Inputs
from workbench.tasks.scoring import RowScore, share, softmax, summarise
from workbench.tasks.text import TextTask
from workbench.tasks.tokens import KEY

MASKED = 0.15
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


class Language(TextTask):
    """A token's key is the id that should be predicted there, or -1."""

    answers_per_row = 10
    longest = 1024
    most_rows = 1000
    tolerance = 2.0
    safe_sparsity = {"structured": 0.02, "magnitude": 0.1, "block": 0.02}
    metrics: Any

    def has_tied_head(self, config: Config) -> bool:
        return bool(config.get("tie_word_embeddings", True))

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


class FillMask(Language):
    name = "fill-mask"
    aliases = ("masked-lm", "mlm")
    auto_class = "AutoModelForMaskedLM"
    heads = ("ForMaskedLM",)
    prompts = ("Text with a [MASK]", "")
    example = ("The soup needs a little more [MASK].", "")
    metrics = {"masked accuracy": share}
    changes_text = True

    def tokenize(self, tokenizer: Any, examples: Examples, limit: int) -> Any:
        """Tokenize the texts. One with no mask gets some, at random places that are seeded by the text."""
        texts = [re.sub(r"(?i)\[mask\]|<mask>", lambda _: tokenizer.mask_token, text) for text in examples.texts]
        encoded = super().tokenize(tokenizer, Examples(texts=texts), limit)
        special = set(tokenizer.all_special_ids)
        encoded[KEY] = []
        for text, ids in zip(texts, encoded["input_ids"], strict=True):
            places = [place for place, token in enumerate(ids) if token == tokenizer.mask_token_id]
            words = [place for place, token in enumerate(ids) if token not in special]
            rng = np.random.default_rng(crc32(text.encode()))
            key = np.full(len(ids), -1)
            key[places] = -2  # asked, with no right answer known
            for place in () if places else rng.permutation(words)[: max(1, round(MASKED * len(words)))]:
                key[place] = ids[place]
                ids[place] = tokenizer.mask_token_id
            encoded[KEY].append(key)
        return encoded

    def trim_for_display(self, output: np.ndarray, length: int, key: Any) -> np.ndarray:
        return output[np.argmax(key != -1)]


class NextToken(Language):
    name = "text-generation"
    aliases = ("causal-lm", "causal-language-model", "language-modeling", "clm")
    auto_class = "AutoModelForCausalLM"
    heads = ("ForCausalLM", "LMHeadModel")
    prompts = ("Text to continue", "")
    example = ("She put the kettle on and made a cup of", "")
    writes_text = True
    metrics = {"perplexity": perplexity, "next-token accuracy": share}

    def can_score(self, config: Config) -> bool:
        """An encoder would see the token that it is to predict."""
        return bool(config.get("is_decoder")) or not FillMask().recognises(config)

    def template(self, model: Source, original: Original, files: Path) -> tuple[Inputs, list[Finding]]:
        settings = model.folder / "generation_config.json"
        if settings.exists():
            shutil.copyfile(settings, files / settings.name)
        return super().template(model, original, files)

    def tokenize(self, tokenizer: Any, examples: Examples, limit: int) -> Any:
        encoded = super().tokenize(tokenizer, Examples(texts=examples.texts), limit)
        encoded.pop("token_type_ids", None)  # GPT-2 would add a word's vector for them, and is never given any
        encoded[KEY] = [[*ids[1:], -1] for ids in encoded["input_ids"]]
        return encoded

    def trim_for_display(self, output: np.ndarray, length: int, key: Any) -> np.ndarray:
        return output[length - 1]
