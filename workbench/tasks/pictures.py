"""The tasks on pictures. Their inputs come from the model's own image processor."""

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from workbench.core import Examples, Fault, Finding, Query, Source, WorkbenchError, report
from workbench.read_input import pixel_values
from workbench.tasks import retrieval, timm
from workbench.tasks.base import ModelFiles, Original, OutputPairs, Scored, Task, Tensor
from workbench.tasks.classification import Classifier
from workbench.tasks.config import Config, read_config, reads_pictures
from workbench.tasks.embeddings import Embeddings, as_a_search
from workbench.tasks.inputs import Batch, FixedShape, Inputs, Runner
from workbench.tasks.ranking import cosine
from workbench.tasks.samples import Samples

PIXELS = "pixel_values"
PROCESSOR = "preprocessor_config.json"
BUNDLED = Path(__file__).parents[1] / "samples"
MAX_THUMBNAILS = 60
MAX_QUERIES = 1000


class Pictures(Samples):
    unit = "pixel values"

    def pinned(self, shape: FixedShape, /) -> Self:
        if shape.length or shape.buckets:
            raise WorkbenchError(
                "Pictures have no length to fix, which TVM needs. Choose another target, and no lengths."
            )
        return super().pinned(shape)


def load_processor(model: Source) -> Any:
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        settings = read_config(model.folder).get(timm.PROCESSOR)
        if settings:
            Path(folder, PROCESSOR).write_text(json.dumps(settings))
        try:
            place = folder if settings else model.tokenizer_folder
            return transformers.AutoImageProcessor.from_pretrained(place, backend="pil", trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            fix = f"Save its {PROCESSOR} in the folder, or name the base model with tokenizer=."
            raise Fault("config-mismatch", f"The image processor does not load: {error}", fix, model.name) from error


def processed(model: Source, files: Iterable[tuple[str, bytes]]) -> Iterator[Batch]:
    """Yield each picture as the model takes it. Float16 halves the disk, and is far finer than a pixel's 8 bits."""
    from workbench.tasks.picture_files import decode

    processor = load_processor(model)
    config = read_config(model.folder)
    if (config.get("num_channels") or 3) not in (1, 3):
        message = f"{model.name} reads {config['num_channels']} channels, and a picture has one or three."
        raise Fault("input-mismatch", message, "Give it as a module with example_inputs.", PIXELS)
    for name, content in files:
        report(name)
        yield {PIXELS: pixel_values(decode(name, content), processor, config).astype(np.float16)}


class PictureTask(Task):
    inputs = Pictures
    folder = "pictures"
    sample = "pictures-{}"
    sample_labels = frozenset({"no model's label"})
    prompts = ("Picture", "")
    example = (str(BUNDLED / "pictures-evaluation" / "cat.jpg"), "")
    most_rows = 2000
    trial_rows = 400
    safe_sparsity = {"structured": 0.05, "magnitude": 0.2, "block": 0.05}

    def takes(self, config: Config) -> bool:
        return reads_pictures(config)

    def fits_graph(self, model: Source, inputs: Mapping[str, tuple[str, bool]], output: str) -> bool:
        return list(inputs) == [PIXELS] and output == self.output and (model.tokenizer_folder / PROCESSOR).exists()

    def encode(self, model: Source, examples: Examples) -> tuple[Inputs, list[Finding]]:
        return Pictures.of(processed(model, examples.files()), len(examples.texts)), []

    def template(self, model: Source, original: Original, files: Path) -> tuple[Inputs, list[Finding]]:
        (files / "config.json").write_text(json.dumps(read_config(model.folder), indent=2))
        processor = load_processor(model)
        if read_config(model.folder).get("num_channels") == 1:
            processor.do_convert_rgb = False
        processor.save_pretrained(files)
        pictures = [(path.name, path.read_bytes()) for path in sorted(BUNDLED.glob("pictures-calibration/*.jpg"))]
        return Pictures.of(processed(model, pictures), len(pictures)), []

    def checks(self) -> list[tuple[str, str | None]]:
        return [(str(BUNDLED / "pictures-evaluation" / name), None) for name in ("cat.jpg", "rocket.jpg")]

    def output_axes(self, free: dict[int, str], rank: int) -> dict[int, str]:
        return free

    def question(self, text: str, pair: str | None) -> Examples:
        path = Path(text.strip(' "')).expanduser()
        if not path.is_file():
            raise WorkbenchError(f"There is no picture {text[:200]!r}. Give the path of one.")
        return Examples(texts=[str(path.resolve())])

    def ask(self, run: Runner, model: Source, asked: Examples, shape: FixedShape, example: Batch) -> list[np.ndarray]:
        (batch,) = processed(model, [(Path(asked.texts[0]).name, Path(asked.texts[0]).read_bytes())])
        return [run({PIXELS: np.stack([batch[PIXELS]] * (shape.batch_size or 1), dtype=np.float32)})[0]]


def with_thumbnails(scored: Scored, examples: Examples) -> Scored:
    """Give the first of the changed answers their pictures."""
    from workbench.tasks.picture_files import thumbnail

    first = scored.changes[:MAX_THUMBNAILS]
    rows = {name: row for row, name in enumerate(examples.texts)}
    files = examples.take([rows[change.text] for change in first]).files() if first else ()
    shown = [change.model_copy(update={"picture": thumbnail(*x)}) for change, x in zip(first, files, strict=True)]
    return scored._replace(changes=[*shown, *scored.changes[MAX_THUMBNAILS:]])


class ImageClassification(Classifier, PictureTask):
    name = "image-classification"
    auto_class = "AutoModelForImageClassification"
    heads = ("ForImageClassification", "ForImageClassificationWithTeacher")

    def read_labels(self, cells: list[str], texts: list[str], names: list[str], mapping: Mapping[str, str]) -> Any:
        """A label may also be one of a class's names, as "tabby" is of "tabby, tabby cat", with _ for a space."""
        given = sorted(set(cells))
        meanings = defaultdict(set)
        for index, name in enumerate(names):
            for word in (name, *name.split(",")):
                meanings[re.sub(r"[\s_]+", " ", word.strip().casefold())].add(str(index))
        found = {cell: meanings.get(re.sub(r"[\s_]+", " ", cell.casefold()), set()) for cell in given}
        known = {cell: min(ids) for cell, ids in found.items() if len(ids) == 1 and not cell.isdigit()}
        all_of_imagenet = len(given) == len(names) and all(re.fullmatch(r"n\d{8}", cell) for cell in given)
        if all_of_imagenet and not known:  # its classes are numbered in the order of their WordNet ids
            known = {cell: str(index) for index, cell in enumerate(given)}
        return super().read_labels(cells, texts, names, {**known, **mapping})

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        return with_thumbnails(super().score(outputs, examples, files), examples)


class ImageEmbeddings(PictureTask):
    name = "image-embeddings"
    aliases = ("image-feature-extraction",)
    auto_class = "AutoModel"
    heads = ("Model", "Backbone")
    output = "pooler_output"
    also_gives = ("last_hidden_state",)
    tolerance = 2.0
    shares = False
    label_column = Classifier.label_column

    def read_labels(self, cells: list[str], texts: list[str], names: list[str], mapping: Mapping[str, str]) -> Any:
        numbers = {name: number for number, name in enumerate(sorted(set(cells)))}
        return [numbers[cell] for cell in cells]

    def result(self, model: Any, result: Any, inputs: dict[str, Any]) -> Tensor:
        """Return what the model pools itself, or else its first token."""
        pooled = result.get("pooler_output")
        if pooled is None and "last_hidden_state" not in result:
            message = f"This backbone gives only {', '.join(result)}, and no embedding of the whole picture."
            raise Fault("unsupported-op", message, "Give it as a module with example_inputs.")
        return result["last_hidden_state"][:, 0] if pooled is None else pooled.flatten(1)

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        """With classes, each picture searches for the others of its class. Without, the cosines are compared."""
        rest = iter(outputs)
        first = list(islice(rest, MAX_QUERIES))
        members = defaultdict(list)
        for name, label in zip(examples.texts, examples.labels or (), strict=False):
            members[label].append(name)
        asking = [row for row, label in enumerate((examples.labels or [])[:MAX_QUERIES]) if members[label][1:]]
        if len(members) < 2 or 2 * len(asking) < len(first) or not examples.labels:
            scored = Embeddings().score(chain(first, rest), Examples(texts=examples.texts), files)
            others, findings = as_a_search(list(zip(first[::2], first[1::2], strict=False)))
            return Scored(scored.quality.model_copy(update={"others": others}), (), findings)
        names = examples.texts
        classes = examples.labels
        relevant = ({x: 1 for x in members[classes[row]] if x != names[row]} for row in asking)
        queries = [Query(text=names[x], source=names[x], judged=y) for x, y in zip(asking, relevant, strict=True)]
        found = retrieval.search(chain((first[row] for row in asking), first, rest), queries, names, True)
        scored = retrieval.score(found, Examples(texts=names, ids=names, queries=queries))
        return with_thumbnails(scored._replace(answers=None), examples)

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        return {"cosine to the original": cosine(rows[0], original[0])}
