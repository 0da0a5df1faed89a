"""Texts that may be a collection: documents, and the queries that search them."""

import random

from workbench.checkpoints import POOLING, Config
from workbench.checkpoints.config import encoder_step
from workbench.checkpoints.sentence_settings import AS_MODULE
from workbench.core import Examples, WorkbenchError
from workbench.inputs import collection
from workbench.inputs.text import Text
from workbench.inputs.tokens import Passages

PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
"""The prompts that sentence-transformers looks for, in `encode_query` and in `encode_document`."""


class TextsApart(Text):
    """Each text is a row of its own, as an embedder reads it."""

    prompts = ("Text", "Second text")
    example = ("A dog chases a ball.", "A puppy is playing fetch.")
    folder = "collection"

    def for_scoring(self, examples: Examples, limit: int) -> tuple[Examples, list[str]]:
        return (examples, []) if examples.pairs else collection.with_queries(examples)

    def for_calibration(self, examples: Examples) -> Examples:
        """Follow each long document with a few of its words, since the model must go on understanding queries."""
        found = super().for_calibration(examples)
        if examples.ids is None:
            return found
        texts = []
        for text in found.texts:
            texts.append(text)
            opening = collection.opening(text)
            if opening != text:
                texts.append(opening)
        return Examples(texts=texts)

    def as_read(self, examples: Examples, config: Config) -> list[Passages]:
        """Return a row for each query and then for each text. The two texts of a pair are two rows."""
        texts = list(examples.texts)
        if examples.pairs:
            texts = [text for pair in zip(examples.texts, examples.pairs, strict=True) for text in pair]
        if not examples.queries:
            return super().as_read(Examples(texts=texts), config)
        queries = [query.text for query in examples.queries]
        return [_in_role("query", queries, config), _in_role("document", texts, config)]

    def checks(self) -> list[tuple[str, str | None]]:
        return [(text, pair) for text, pair in super().checks() if pair is None]


class TextsTogether(Text):
    """A query and a document are one row, as a reranker reads them."""

    prompts = ("Text", "Second text")
    example = ("How long should tea steep?", "Black tea needs about four minutes.")
    folder = "collection"

    def for_scoring(self, examples: Examples, limit: int) -> tuple[Examples, list[str]]:
        if examples.ids is None:
            return examples, []
        examples, notes = collection.with_queries(examples)
        count = len(examples.queries)
        most = max(1, limit // collection.CANDIDATES)
        if count > most:
            examples = examples.model_copy(update={"queries": random.Random(0).sample(examples.queries, most)})
            notes.append(f"Only a seeded sample of {most:,} of the {count:,} queries is used. max_rows= allows more.")
        note = (
            f"Each query's candidates are the {collection.CANDIDATES} "
            "documents that a keyword search (BM25) ranks first."
        )
        return collection.with_candidates(examples), [*notes, note]

    def for_calibration(self, examples: Examples) -> Examples:
        """Pair each document with a query that is cut from it or, every other time, from another document."""
        found = super().for_calibration(examples)
        if examples.ids is None:
            return found
        asked = [collection.opening(found.texts[row - row % 2]) for row in range(len(found.texts))]
        return Examples(texts=asked, pairs=found.texts)

    def as_read(self, examples: Examples, config: Config) -> list[Passages]:
        if examples.queries:
            texts = dict(zip(examples.ids or (), examples.texts, strict=True))
            pairs = [(query.text, texts[name]) for query in examples.queries for name in query.candidates]
            examples = Examples(texts=[query for query, _ in pairs], pairs=[document for _, document in pairs])
        return super().as_read(examples, config)


def _in_role(role: str, texts: list[str], config: Config) -> Passages:
    """Return the texts as `encode_query` or `encode_document` reads them."""
    step = encoder_step(config)
    prompts = step.get("stated", {}).get("prompts") or {}
    stated = [prompts[name] for name in PROMPT_NAMES[role] if name in prompts]
    prompt = (stated[0] if stated else step.get("prompt")) or ""
    if prompt and not all(each.get("include_prompt", True) for each in config[POOLING]):
        raise WorkbenchError(f"The pooling leaves out the {role} prompt, which is not applied here. {AS_MODULE}")
    return Passages(Examples(texts=texts), prompt, step.get(f"{role}_length"))
