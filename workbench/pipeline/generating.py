"""The stages for an export that writes text: check its cache, time it, and let both models write."""

from pathlib import Path

from workbench.core import Generation, Job, Source, progress
from workbench.engine import Output, stage
from workbench.engine.worker import KEPT
from workbench.generation import checks
from workbench.generation.original import Texts, prompt_ids, side_by_side
from workbench.generation.timing import PROMPT_TOKENS, time_writing
from workbench.inputs import Encoded
from workbench.inputs.language import TextToContinue
from workbench.measure.timing import PAUSE
from workbench.measure.verification import CASES, TOLERANCE, load_cases, save_cases
from workbench.pipeline.loading import Model
from workbench.targets import Written
from workbench.targets.onnx import Onnx
from workbench.tasks import Task
from workbench.workspace import Run, Session


def verify_cache(session: Session, model: Model, exported: Written, run: Run) -> Run:
    """Compare the float export, fed token by token, with the PyTorch model that reads each text whole."""
    if not (exported.writes_text and run.verification):
        return run
    cases = probe_steps(session, model.weights, model.task, model.original)
    return compare_steps(session, exported, cases, model.job.threads).noted_on(run).with_findings(*cases.findings)


@stage("Probing the cache", torch=True)
def probe_steps(out: Path, source: Source, task: Task, example: Encoded) -> Output:
    from workbench.measure.original import Original

    model = Original(source, task).module.model
    save_cases(out / CASES, list(checks.expected_steps(model, task.inputs.load(example.folder))))
    return Output(findings=tuple(checks.unchecked_window(model)))


class Stepped(Output):
    steps: int
    max_error: float

    def noted_on(self, run: Run) -> Run:
        assert run.verification
        checked = {"steps": self.steps, "max_error": max(self.max_error, run.verification.max_error)}
        return run.replace(verification=run.verification.model_copy(update=checked))


@stage("Verifying the cache")
def compare_steps(out: Path, exported: Written, probed: Output, threads: int) -> Stepped:
    from workbench.graph.runtime import open_session

    session = open_session(exported.folder / Onnx.file, threads)
    cases = load_cases(probed.folder / CASES)
    error = max(checks.check_steps(session, case, TOLERANCE) for case in cases)
    return Stepped(steps=sum(expected.shape[1] for _, expected in cases), max_error=error)


def measure_generation(session: Session, model: Model, built: Written, run: Run) -> Run:
    if not built.writes_text:
        return run
    job = model.job
    task = model.task
    example = model.original.folder

    def time_both() -> Generation:
        from workbench.graph.runtime import open_session
        from workbench.measure.original import Original

        inputs = task.inputs.load(example)
        length = min(job.length or PROMPT_TOKENS, inputs.max_length - 1)
        prompt = inputs.shaped([length])["input_ids"][0].tolist()
        ours = open_session(built.folder / Onnx.file, job.threads)
        return time_writing(ours, Original(job.model, task).module.model, prompt, PAUSE)

    return run.replace(generation=session.call("Timing the writing", time_both, torch=True, timed=True))


def write(job: Job, task: Task, folder: Path, prompt: str, count: int, chat: bool) -> Texts:
    """Let both models continue a prompt, and share their texts as they grow. It is called in a worker."""
    from workbench.graph.runtime import open_session
    from workbench.inputs.tokenizing import load_tokenizer
    from workbench.measure.original import Original

    tokenizer = load_tokenizer(job.model)
    model = Original(job.model, task).module.model
    if KEPT.get("writing folder") != folder:
        KEPT.update({"writing folder": folder, "writing": open_session(folder / Onnx.file, job.threads)})
    ids = prompt_ids(tokenizer, prompt, chat)
    for texts in side_by_side(KEPT["writing"], model, tokenizer, ids, count, TextToContinue.longest):
        progress.share(texts)
    return texts
