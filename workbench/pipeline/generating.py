"""The stages for a model that writes with a key-value cache: check the cache, time it, and let both models write."""

import json
from itertools import islice, takewhile, zip_longest
from pathlib import Path

from workbench.core import Finding, Generation, Job, Source, WorkbenchError, report
from workbench.engine import Output, stage
from workbench.engine.worker import KEPT
from workbench.measure import generation, timing
from workbench.measure.verification import CASES, load_cases, save_cases
from workbench.pipeline.loading import Model
from workbench.targets import Written
from workbench.targets.onnx import Onnx
from workbench.tasks import Encoded, Task
from workbench.workspace import Run, Session
from workbench.workspace.generate import Writer, end_ids, greedy

Texts = dict[str, list[str]]
"""The text of each new token, under "original" and under "run"."""


def verify_cache(session: Session, model: Model, exported: Written, run: Run) -> Run:
    """Compare the float export, fed token by token, with the PyTorch model that reads each text whole."""
    if not (model.recipe.kv_cache and run.verification):
        return run
    cases = probe_steps(session, model.weights, model.task, model.original)
    found = compare_steps(session, exported, cases, model.job.threads)
    checked = {"steps": found.steps, "max_error": max(found.max_error, run.verification.max_error)}
    return run.replace(verification=run.verification.model_copy(update=checked)).with_findings(*cases.findings)


@stage("Probing the cache", torch=True)
def probe_steps(out: Path, source: Source, task: Task, example: Encoded) -> Output:
    from workbench.measure.original import Original

    model = Original(source, task).module.model
    save_cases(out / CASES, list(generation.expected_steps(model, task.inputs.load(example.folder))))
    window = getattr(model.config, "sliding_window", None) or 0
    message = f"The sliding window of {window:,} tokens is too long to be checked here."
    note = Finding.info("partly-checked", message, "Compare it with the original before you give it that many.")
    return Output(findings=(note,) * (window >= generation.LONGEST))


class Stepped(Output):
    steps: int
    max_error: float


@stage("Verifying the cache")
def compare_steps(out: Path, exported: Written, probed: Output, threads: int) -> Stepped:
    from workbench.graph.runtime import open_session

    session = open_session(exported.folder / Onnx.file, threads)
    cases = load_cases(probed.folder / CASES)
    error = max(generation.check_steps(session, case) for case in cases)
    return Stepped(steps=sum(expected.shape[1] for _, expected in cases), max_error=error)


def measure_generation(session: Session, model: Model, built: Written, run: Run) -> Run:
    if not model.recipe.kv_cache:
        return run
    job = model.job
    task = model.task
    example = model.original.folder

    def time_both() -> Generation:
        from workbench.graph.runtime import open_session
        from workbench.measure.original import Original

        length = min(job.length or generation.PROMPT, (inputs := task.inputs.load(example)).max_length - 1)
        ours = open_session(built.folder / Onnx.file, job.threads)
        theirs = Original(job.model, task).module.model
        return generation.time_writing(ours, theirs, inputs.shaped([length])["input_ids"][0].tolist(), timing.PAUSE)

    return run.replace(generation=session.call("Timing the writing", time_both, torch=True, timed=True))


def write(job: Job, task: Task, folder: Path, prompt: str, count: int, chat: bool) -> Texts:
    """Let both models continue a prompt, token by token, and report all their text so far. It is called in a worker."""
    from workbench.graph.runtime import open_session
    from workbench.measure.original import Original
    from workbench.tasks.tokenizing import load_tokenizer

    tokenizer = load_tokenizer(job.model)
    model = Original(job.model, task).module.model
    chat = chat and bool(tokenizer.chat_template)
    if chat:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
        )
    ids = tokenizer(prompt, add_special_tokens=not chat)["input_ids"]
    room = min(model.config.max_position_embeddings, task.longest) - len(ids)
    if room < 1:  # type: ignore[attr-defined]
        raise WorkbenchError(f"The prompt has {len(ids):,} tokens, which leaves no room to write. Shorten it.")
    if KEPT.get("writing folder") != folder:
        KEPT.update({"writing folder": folder, "writing": open_session(folder / Onnx.file, job.threads)})
    ends = end_ids(model.generation_config.to_dict(), model.config.to_dict())
    writers = {"original": generation.TorchWriter(model), "run": Writer(KEPT["writing"])}
    streams = [takewhile(lambda x: x not in ends, islice(greedy(x, ids), min(count, room))) for x in writers.values()]
    written = {name: list[int]() for name in writers}
    texts = {name: list[str]() for name in writers}
    for tokens in zip_longest(*streams):
        for name, token in zip(writers, tokens, strict=True):
            if token is not None:  # a character can take several tokens, and shows with the last of them
                written[name].append(token)
                whole = tokenizer.decode(written[name], clean_up_tokenization_spaces=False).rstrip("\ufffd")
                texts[name].append(whole[sum(map(len, texts[name])) :])
        report(json.dumps(texts), max(map(len, written.values())) / count)
    return texts
