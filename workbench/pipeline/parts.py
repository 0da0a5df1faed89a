"""The stages for a model of several graphs: the check of a decoder's cache, and each part's figures."""

from pathlib import Path

from workbench.core import Part, Source
from workbench.engine import Output, stage
from workbench.generation import answer_checks
from workbench.generation.answering import Answerer
from workbench.inputs import DECODER_IDS, Encoded
from workbench.measure.verification import TOLERANCE, load_cases, save_cases
from workbench.pipeline.generating import Stepped
from workbench.pipeline.layers import Workload
from workbench.pipeline.loading import Model
from workbench.targets import Written
from workbench.tasks import Task
from workbench.workspace import Run, Session

STEPS = "steps.npz"
ANSWERS = "answers.npz"


def verify_decoder(session: Session, model: Model, exported: Written, run: Run) -> Run:
    if not (model.task.head.writes_answers and run.verification):
        return run
    cases = probe_decoder(session, model.weights, model.task, model.original)
    return compare_decoder(session, exported, cases, model.job.threads).noted_on(run)


@stage("Probing the cache", torch=True)
def probe_decoder(out: Path, source: Source, task: Task, example: Encoded) -> Output:
    from workbench.measure.original import Original

    model = Original(source, task).module.model
    inputs = task.inputs.load(example.folder)
    save_cases(out / STEPS, list(answer_checks.expected_steps(model, inputs)))
    save_cases(out / ANSWERS, list(answer_checks.expected_answers(model, inputs)))
    return Output()


@stage("Verifying the cache")
def compare_decoder(out: Path, exported: Written, probed: Output, threads: int) -> Stepped:
    answerer = Answerer(exported.folder, threads)
    cases = load_cases(probed.folder / STEPS)
    error = max(answer_checks.check_steps(answerer, case, TOLERANCE) for case in cases)
    for case in load_cases(probed.folder / ANSWERS):
        answer_checks.check_answers(answerer, case, TOLERANCE)
    return Stepped(steps=sum(batch[DECODER_IDS].shape[1] for batch, _ in cases), max_error=error)


def measure_parts(session: Session, model: Model, exported: Written, built: Written, run: Run) -> Run:
    if not model.task.head.has_parts:
        return run
    return run.replace(parts=measure_each(session, exported, built, Workload.of(session, model)).parts)


class Parts(Output):
    parts: tuple[Part, ...]


@stage("Measuring each part", timed=True)
def measure_each(out: Path, exported: Written, built: Written, workload: Workload) -> Parts:
    from workbench.graph.parts import cuts_of
    from workbench.measure import parts

    cuts = cuts_of(workload.task.head, exported.folder)
    threads = workload.threads
    in_float, in_whole = (parts.tensors_at_cuts(x.folder, cuts, workload.batch(), threads) for x in (exported, built))
    return Parts(parts=tuple(parts.measure(built.folder, cut, in_float, in_whole, threads) for cut in cuts))
