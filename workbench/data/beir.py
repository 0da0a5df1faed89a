"""Reads a collection in BEIR's layout: corpus.jsonl, queries.jsonl, and judgements in qrels/test.tsv."""

import gzip
import heapq
import json
import random
import re
from collections.abc import Iterator
from typing import Any

from workbench.core import Examples, Query, WorkbenchError
from workbench.core.folders import Folder
from workbench.data import ReadOptions, judgements
from workbench.data.text import read_lines
from workbench.inputs import collection

MAX_DOCUMENTS = 10_000_000
MAX_QUERIES = 1000
CORPUS = ("corpus.jsonl", "corpus.jsonl.gz")
MAX_CHARACTERS = 30_000
"""A document is cut to this, which is more than the 4,096 tokens that are ever read."""
SPLITS = ("test", "dev", "validation", "train")
LAYOUT = "A collection is a folder with corpus.jsonl and, if you have them, queries.jsonl and qrels/test.tsv."


def read(folder: Folder, options: ReadOptions) -> tuple[Examples, list[str]]:
    """Return the documents and the queries. The corpus is streamed, and only a sample of a large one is held."""
    folder = _around_corpus(folder)
    corpus = folder.find(*CORPUS)
    if not corpus:
        raise WorkbenchError(f"{folder.name} has no corpus.jsonl. {LAYOUT}")
    queries, notes = _queries(folder, options) if options.role == "evaluation" else ({}, [])
    needed = {name for query in queries.values() for name in query.judged} | {*queries}
    rng = random.Random(0)
    count = 0
    kept: dict[str, tuple[int, str]] = {}
    lottery: list[tuple[float, int, str, str]] = []
    for count, (name, text) in enumerate(_records(folder, corpus, options.encoding), 1):
        if count > MAX_DOCUMENTS:
            raise WorkbenchError(f"{folder.name} has more than {MAX_DOCUMENTS:,} documents. Give a sample of it.")
        if name in needed:
            kept[name] = count, text
        add = heapq.heappush if len(lottery) < options.max_rows else heapq.heappushpop
        add(lottery, (rng.random(), count, name, text))
    kept |= {name: (number, text) for _, number, name, text in sorted(lottery, key=lambda drawn: drawn[1])}
    if len(kept) < 2 or (len(kept) < collection.MIN_DOCUMENTS and not queries and options.role == "evaluation"):
        raise WorkbenchError(f"{folder.name} has {len(kept)} documents, which are too few to search. Give more.")
    if count <= options.max_rows and len(kept) < count:
        notes.append(f"{count - len(kept):,} documents repeat an earlier one's id, and replace it.")
    judged = {name for query in queries.values() for name in query.judged}
    absent = len(judged - kept.keys())
    if absent:
        if absent == len(judged):
            raise WorkbenchError(f"No judged document is in {corpus}. Check that the two files use the same ids.")
        notes.append(f"{absent:,} judged documents are not in the corpus, so no model can find them.")
    for name, query in queries.items():
        if name in kept and kept[name][1] == query.text and name not in query.judged:  # a query that is a document too
            queries[name] = query.model_copy(update={"source": name})
    ids = sorted(kept, key=lambda name: kept[name][0])
    examples = Examples(texts=[kept[name][1] for name in ids], ids=ids)
    examples = collection.sampled(examples, list(queries.values()), options.max_rows)
    if count > options.max_rows and options.role == "evaluation":
        note = f"Only a seeded sample of {len(examples.texts):,} of the {count:,} documents is used"
        if examples.labelled:
            note += f", with {len(examples.queries):,} queries and all their judged documents"
        notes.append(f"{note}. Scores are higher than on the whole collection. max_rows= allows more.")
    return examples, notes


def _around_corpus(folder: Folder) -> Folder:
    """Return the subfolder that holds the corpus. An archive may have it beside a README."""
    if folder.find(*CORPUS):
        return folder
    places = sorted({name.rpartition("/")[0] for name in folder.files if name.lower().rpartition("/")[2] in CORPUS})
    if len(places) > 1:
        raise WorkbenchError(f"{folder.name} holds several collections: {', '.join(places)}. Give one of them.")
    return folder.below(f"{places[0]}/") if places else folder


def _queries(folder: Folder, options: ReadOptions) -> tuple[dict[str, Query], list[str]]:
    """Return the queries that have a relevant document, or all of them if there are no judgements."""
    file = folder.find("queries.jsonl", "queries.jsonl.gz")
    qrels = _judgements_file(folder, options.sheet)
    if not file:
        if qrels:
            raise WorkbenchError(f"{folder.name} has judgements, but no queries.jsonl. {LAYOUT}")
        return {}, []
    asked = dict(_records(folder, file, options.encoding))
    judged = judgements.read(_lines(folder, qrels, options.encoding), qrels, asked.keys()) if qrels else {}
    texts = {name: text for name, text in asked.items() if text and (name in judged or not qrels)}
    if not texts:
        cause = f"has a relevant document in {qrels}. Check that both use the same ids" if qrels else "has a text"
        raise WorkbenchError(f"No query in {file} {cause}.")
    notes = [f"The judgements are from {qrels}." if qrels else "There are no judgements, so the original is the judge."]
    missing = len(judged.keys() - texts.keys())
    if missing:
        notes.append(f"{missing:,} judged queries are not in {file}, and were skipped.")
    count = len(texts)
    if count > MAX_QUERIES:
        texts = dict(random.Random(0).sample(list(texts.items()), MAX_QUERIES))
        notes.append(f"Only a seeded sample of {MAX_QUERIES:,} of the {count:,} queries is used.")
    return {name: Query(text=text, judged=judged.get(name, {})) for name, text in texts.items()}, notes


def _judgements_file(folder: Folder, split: str | None) -> str | None:
    files = [name for name in folder.files if name.lower().startswith("qrels")]
    wanted = [split.lower()] if split else SPLITS
    chosen = next((name for each in wanted for name in files if each in re.split(r"[/._-]", name.lower())), None)
    if not chosen and (split or len(files) > 1):
        raise WorkbenchError(f"The judgements in {folder.name} are {', '.join(files) or 'none'}. Name one with sheet=.")
    return chosen or next(iter(files), None)


def _records(folder: Folder, file: str, encoding: str | None) -> Iterator[tuple[str, str]]:
    """Yield each record's id, and its title and text as one."""
    for number, line in _lines(folder, file, encoding):
        try:
            record: dict[str, Any] = {key.lower(): value for key, value in json.loads(line).items()}
            text = " ".join(str(part).strip() for part in (record.get("title"), record["text"]) if part)
            yield str(record["_id" if "_id" in record else "id"]), text.strip()[:MAX_CHARACTERS]
        except (ValueError, KeyError, AttributeError):
            raise WorkbenchError(f'Line {number} of {file} is not a JSON object with an "_id" and a "text".') from None


def _lines(folder: Folder, file: str, encoding: str | None) -> Iterator[tuple[int, str]]:
    with folder.open(file) as packed:
        raw: Any = gzip.GzipFile(fileobj=packed) if file.lower().endswith(".gz") else packed
        yield from read_lines(raw, file, encoding)
