"""A picture, read with the model's own image processor."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from workbench.checkpoints import Config, Original, read_config, timm
from workbench.checkpoints.config import reads_pictures
from workbench.core import Examples, Fault, Source, WorkbenchError, report
from workbench.inputs.batches import Batch, FixedShape, Runner
from workbench.inputs.reader import Answer, Encoding, Media, Question, Reader, Signature, write_config
from workbench.inputs.samples import Samples
from workbench.read_input import pixel_values

PIXELS = "pixel_values"
PROCESSOR = "preprocessor_config.json"
SUFFIXES = re.compile(r"\.(jpe?g|jfif|png|webp|bmp|gif|tiff?|avif|heic|heif|p[pg]m)$", re.I)
BUNDLED = Path(__file__).parents[1] / "samples"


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

    timm_settings = read_config(model.folder).get(timm.PROCESSOR)
    if timm_settings:
        return transformers.BitImageProcessorPil.from_dict(timm_settings)
    try:
        folder = model.tokenizer_folder
        return transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        fix = f"Save its {PROCESSOR} in the folder, or name the base model with tokenizer=."
        raise Fault("config-mismatch", f"The image processor does not load: {error}", fix, model.name) from error


def processed(model: Source, files: Iterable[tuple[str, bytes]]) -> Iterator[Batch]:
    """Yield each picture as the model takes it. Float16 halves the disk, and is far finer than a pixel's 8 bits."""
    from workbench.inputs.picture_files import decode

    processor = load_processor(model)
    config = read_config(model.folder)
    if (config.get("num_channels") or 3) not in (1, 3):
        message = f"{model.name} reads {config['num_channels']} channels, and a picture has one or three."
        raise Fault("input-mismatch", message, "Give it as a module with example_inputs.", PIXELS)
    for name, content in files:
        report(name)
        yield {PIXELS: pixel_values(decode(name, content), processor, config).astype(np.float16)}


class Picture(Reader):
    inputs = Pictures
    prompts = ("Picture", "")
    example = (str(BUNDLED / "pictures-evaluation" / "cat.jpg"), "")
    folder = "pictures"
    media = Media("picture", SUFFIXES, "JPEG or PNG")
    most_rows = 2000
    trial_rows = 400

    def takes(self, config: Config) -> bool:
        return reads_pictures(config)

    def misfits(self, model: Source, signature: Signature) -> list[str]:
        causes = [] if (model.tokenizer_folder / PROCESSOR).exists() else [f"no {PROCESSOR} lies beside it"]
        if list(signature) != [PIXELS]:
            causes.append(f"the graph takes {', '.join(signature)}, where an image processor gives {PIXELS}")
        return causes

    def encode(self, model: Source, auto_class: str, examples: Examples) -> Encoding:
        return Pictures.of(processed(model, examples.files()), len(examples.texts)), []

    def template(self, model: Source, auto_class: str, original: Original, files: Path) -> Encoding:
        write_config(model, files)
        processor = load_processor(model)
        if read_config(model.folder).get("num_channels") == 1:
            processor.do_convert_rgb = False
        processor.save_pretrained(files)
        pictures = [(path.name, path.read_bytes()) for path in sorted(BUNDLED.glob("pictures-calibration/*.jpg"))]
        return Pictures.of(processed(model, pictures), len(pictures)), []

    def checks(self) -> list[tuple[str, str | None]]:
        return [(str(BUNDLED / "pictures-evaluation" / name), None) for name in ("cat.jpg", "rocket.jpg")]

    def check_file(self, name: str, content: bytes) -> None:
        from workbench.inputs.picture_files import decode

        decode(name, content, 8)

    def ask(self, run: Runner, model: Source, auto_class: str, question: Question) -> list[Answer]:
        path = Path(question.asked.texts[0])
        (picture,) = processed(model, [(path.name, path.read_bytes())])
        rows = [picture[PIXELS]] * (question.shape.batch_size or 1)
        return [Answer(run({PIXELS: np.stack(rows, dtype=np.float32)})[0])]
