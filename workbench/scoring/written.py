"""Scores answers that a model writes: translations by chrF, summaries by ROUGE, and speech by word error rate."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, groupby
from typing import Any, NamedTuple

import numpy as np

from workbench.checkpoints import ModelFiles
from workbench.core import Change, Examples, Quality
from workbench.core.measurements import WORD_ERROR_RATE
from workbench.scoring.scorer import OutputPairs, Scored, Scorer
from workbench.scoring.summary import Metric, RowScore, share, summarise

OWN_EXAMPLE = -1
LIKENESS = "likeness to the original's text"
SHOWN = 500
SUMMARY_SHARE = 0.5
"""References that are shorter than this share of their sources are taken for summaries."""
WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")
"""Chinese and Japanese have no spaces, so there each character counts as a word."""


class Answers(NamedTuple):
    """What the run and the original wrote for one example."""

    ours: str
    theirs: str


def words(text: str) -> list[str]:
    """Return the words in lower case, without punctuation. A hyphen parts two words."""
    import jiwer

    return WORD.findall(jiwer.RemovePunctuation()(text.casefold().replace("-", " ")))


class Written(Scorer):
    """An output holds the ids of the written tokens, and then -1 up to the length of its batch."""

    long_labels = True
    shares = False

    def read_labels(self, cells: list[str], texts: list[str], names: list[str], mapping: Mapping[str, str]) -> Any:
        return cells

    def tolerated(self, quality: Quality) -> float:
        """One other word changes all that follows, so a good model's text often departs from the original's."""
        return 15 if quality.metric == LIKENESS else super().tolerated(quality)

    def trim(self, output: np.ndarray, length: int, key: Any) -> np.ndarray:
        """Put the key first. It is the example's number, where an example may have several rows."""
        return np.array([OWN_EXAMPLE if key is None else key, *output[output >= 0]])

    @abstractmethod
    def metrics(self, examples: Examples) -> dict[str, Metric]:
        """Return the metrics, the main one first. Each is given the rows' `figures`."""

    @abstractmethod
    def figures(self, text: str, reference: str) -> Sequence[float]: ...

    @abstractmethod
    def likeness(self, ours: str, theirs: str) -> float:
        """Return how alike two different texts are, from 0 to 1."""

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        answers = list(_by_example(outputs, files))
        references = examples.labels or [None] * len(answers)

        def score_row(row: int, both: Answers, reference: str | None) -> RowScore:
            likeness = 1.0
            change = None
            if both.ours != both.theirs:
                likeness = self.likeness(*both)
                shown: dict[str, Any] = {"original": both.theirs[:SHOWN], "answer": both.ours[:SHOWN]}
                change = Change(text=examples.shown(row), label=reference and reference[:SHOWN], **shown)
            ours, theirs = (() if reference is None else self.figures(text, reference) for text in both)
            return RowScore(ours, theirs, same=likeness, out_of=1, divergence=100 * (1 - likeness), change=change)

        metrics = self.metrics(examples) if examples.labels else {}
        scored = summarise(map(score_row, count(), answers, references), metrics, LIKENESS)
        return scored._replace(answers=([x.ours for x in answers], [x.theirs for x in answers], references))

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        """Return the text, with its likeness to the original's."""
        ours = _text(rows, files)
        theirs = _text(original, files)
        return {ours: 1.0 if ours == theirs else self.likeness(ours, theirs)}


def _text(rows: Sequence[np.ndarray], files: ModelFiles) -> str:
    return " ".join(files.text(row[1:]).strip() for row in rows).strip()


def _by_example(outputs: OutputPairs, files: ModelFiles) -> Iterator[Answers]:
    def example_of(numbered: tuple[int, tuple[np.ndarray, np.ndarray]]) -> int:
        row, (ours, _) = numbered
        return row if ours[0] == OWN_EXAMPLE else ours[0]

    for _, rows in groupby(enumerate(outputs), example_of):
        ours, theirs = zip(*(pair for _, pair in rows), strict=True)
        yield Answers(_text(ours, files), _text(theirs, files))


class _Words:
    """ROUGE's own tokenizer drops every letter outside a to z."""

    tokenize = staticmethod(words)


class Texts(Written):
    """A row's figures are its ROUGE-L, ROUGE-1 and ROUGE-2, and then the counts that chrF sums over all rows."""

    label_column = "target|tgt|references?|translation|summary|highlights|output|answer"
    ROUGE = {"ROUGE-L": "rougeL", "ROUGE-1": "rouge1", "ROUGE-2": "rouge2"}

    def figures(self, text: str, reference: str) -> Sequence[float]:
        from rouge_score.rouge_scorer import RougeScorer
        from sacrebleu.metrics import CHRF

        rouge = RougeScorer(list(self.ROUGE.values()), tokenizer=_Words()).score(reference, text)
        (counts,) = CHRF()._extract_corpus_statistics([text], [[reference]])  # as its own significance tests do
        return [*(100 * score.fmeasure for score in rouge.values()), *counts]

    def metrics(self, examples: Examples) -> dict[str, Metric]:
        from sacrebleu.metrics import CHRF

        def mean_of(column: int) -> Metric:
            return lambda rows: float(rows[:, column].mean())

        def chrf(rows: np.ndarray) -> float:
            return float(CHRF()._compute_score_from_stats(rows[:, len(self.ROUGE) :].sum(0).tolist()).score)

        rouge = {name: mean_of(column) for column, name in enumerate(self.ROUGE)}
        reference_bytes, source_bytes = (len("".join(x).encode()) for x in (examples.labels or (), examples.texts))
        if reference_bytes < SUMMARY_SHARE * source_bytes:
            return rouge | {"chrF": chrf}
        return {"chrF": chrf, "ROUGE-L": rouge["ROUGE-L"]}

    def likeness(self, ours: str, theirs: str) -> float:
        from sacrebleu import sentence_chrf

        return float(sentence_chrf(ours, [theirs]).score) / 100


class Transcripts(Written):
    """A row's figures are its wrong, missing and added words together, and the words of its reference."""

    label_column = "transcription|transcript|text|sentence"

    def figures(self, text: str, reference: str) -> Sequence[float]:
        import jiwer

        wanted = words(reference)
        found = jiwer.process_words(" ".join(wanted), " ".join(words(text)))
        return found.substitutions + found.deletions + found.insertions, len(wanted)

    def metrics(self, examples: Examples) -> dict[str, Metric]:
        return {WORD_ERROR_RATE: share}

    def likeness(self, ours: str, theirs: str) -> float:
        errors, count = self.figures(ours, theirs)
        return max(0, 1 - errors / max(1, count))
