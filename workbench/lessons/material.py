"""Real weights, activations and timings for a lesson. They are fetched in a worker, so the kernel stays small."""

import shutil
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy

from workbench.bench import Bench
from workbench.core import Recipe, Source
from workbench.data import SAMPLES
from workbench.engine import Output, stage
from workbench.generation.loop import Writer
from workbench.inputs import Encoded
from workbench.lessons.feedback import progress
from workbench.measure.verification import CASES, load_cases
from workbench.pipeline.loading import load
from workbench.pipeline.settings import DEFAULT_MODEL
from workbench.targets import TARGETS
from workbench.tasks import Task
from workbench.workspace import Run

SENTIMENT = DEFAULT_MODEL
SMALL = "sentence-transformers/all-MiniLM-L6-v2"
REVIEWS = SAMPLES / "reviews-calibration.tsv"
PICTURES = "microsoft/resnet-50"
WRITER = "distilbert/distilgpt2"
PLANTED = "distilbert.transformer.layer.3.attention"
CHANNELS = [7, 300, 601]


def layer(bench: Bench, name: str, tokens: int = 300) -> tuple[np.ndarray, np.ndarray]:
    """Return what enters a linear layer, as tokens by inputs, and its weight, as outputs by inputs."""
    with bench.working(progress) as session:
        model = load(session, bench.settings.job(session), Recipe().resolved())
        watched = watch(session, model.weights, model.task, model.calibration, name, tokens)
        progress("")
        with np.load(watched.folder / "layer.npz") as arrays:
            return arrays["x"], arrays["weight"]


@stage("Watching the layer", torch=True)
def watch(out: Path, source: Source, task: Task, calibration: Encoded, name: str, tokens: int) -> Output:
    from workbench.models import loading

    module = loading.load(source, task)
    inputs = task.inputs.load(calibration.folder).head(tokens)
    seen = []
    layer = module.model.get_submodule(name)
    with layer.register_forward_pre_hook(lambda _, args: seen.append(args[0][0].numpy())):
        for group in inputs.in_order(1):
            module.run(inputs.batch(group))
    np.savez(out / "layer.npz", x=np.concatenate(seen), weight=layer.weight.numpy())
    return Output()


def with_outliers(bench: Bench, size: float = 1000) -> Path:
    """Save a DistilBERT with the same answers but a few channels `size` times larger, and return its folder.

    It gets the same bytes every time, so earlier runs of it stay valid.
    """
    with bench.working() as session:
        name = "with-outliers" if size == 1000 else f"with-outliers-{size:g}"
        folder = bench.store.folder / "uploads" / name  # runs refer to it, and an archive takes it along
        session.call("Planting", partial(_add_outliers, folder, bench.settings.job(session).model, size))
    return folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder


def _add_outliers(out: Path, model: Source, size: float) -> None:
    """Write the model with outliers. Attention only averages its values, so scaling them up and back is harmless."""
    weights = safetensors.numpy.load_file(model.folder / "model.safetensors")
    for part in ("weight", "bias"):
        weights[f"{PLANTED}.v_lin.{part}"][CHANNELS] *= size
    weights[f"{PLANTED}.out_lin.weight"][:, CHANNELS] /= size
    out.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(weights, out / "model.safetensors", {"format": "pt"})
    for path in (*model.folder.glob("*.json"), *model.folder.glob("*.txt")):
        shutil.copyfile(path, out / path.name)


def foggy_pictures(folder: str | Path = "foggy-pictures", contrast: float = 0.03) -> Path:
    """Write the bundled calibration pictures with only this share of their contrast, and return the folder."""
    from PIL import Image

    Path(folder).mkdir(parents=True, exist_ok=True)
    for path in (SAMPLES / "pictures-calibration").iterdir():
        picture = Image.open(path).convert("RGB")
        Image.blend(Image.new("RGB", picture.size, "grey"), picture, contrast).save(Path(folder, path.name))
    return Path(folder)


def timings(bench: Bench, run: Run, count: int = 200) -> np.ndarray:
    """Return the milliseconds of each of so many calls, from the first after loading."""
    target = TARGETS[run.recipe.target]
    folder = run.folder
    threads = run.job.threads

    def time_calls() -> np.ndarray:
        call = partial(target.load(folder, threads), load_cases(folder / CASES)[0][0])
        return 1000 * np.array(timeit.repeat(call, number=1, repeat=count))

    with bench.working() as session:
        return session.call("Timing", time_calls, torch=target.needs_torch)


def step_times(bench: Bench, run: Run, length: int = 200) -> tuple[float, float]:
    """Return the milliseconds for the token after a text of this length: reading it all again, and with the cache."""
    path = run.folder / "model.onnx"
    threads = run.job.threads
    ids = np.arange(length + 1)[None] + 300

    def time_steps() -> tuple[float, float]:
        from workbench.graph.runtime import open_session

        loaded = open_session(path, threads)
        times = []
        for _ in range(5):
            writer = Writer(loaded)
            writer.read(ids[:, :-1])
            steps = partial(Writer(loaded).read, ids), partial(writer.read, ids[:, -1:])
            times.append([1000 * timeit.timeit(step, number=1) for step in steps])
        return tuple(np.median(times, axis=0).tolist())

    with bench.working() as session:
        return session.call("Timing", time_steps, timed=True)
