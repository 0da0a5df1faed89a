import json
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from typer.testing import CliRunner

import workbench as wb
from workbench.cli import app
from workbench.core.examples import Examples
from workbench.pipeline.search import judge, rows, trials, widths
from workbench.tasks import TASKS


@pytest.fixture(autouse=True)
def _two_sparsities(monkeypatch):
    monkeypatch.setattr(trials, "PRUNING_TRIALS", 2)


def texts(bench, kept):
    return set(Examples.load(bench.store.path_of(kept)).texts)


def write(path, examples):
    path.write_text("".join(f"{text}\t{label}\n" for text, label in zip(examples.texts, examples.labels, strict=True)))
    return path


def test_it_fits_chooses_and_reports_on_separate_rows_and_resumes(bench, stages):
    heard = []

    def interrupt(run):
        heard.append(run)
        if len(heard) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bench.search(8, on_run=interrupt)
    tried = []
    run = bench.search(8, on_run=tried.append)
    assert tried[:2] == heard
    assert run.ok
    assert [trial.run_id for trial in run.trials] == [trial.id for trial in tried]
    assert any(trial.recipe.prune == "structured" for trial in tried)
    assert run.recipe in [t.recipe for t, judged in zip(tried, run.trials, strict=True) if judged.estimated_drop <= 8]

    fit, choose, report = (texts(bench, kept) for kept in (run.job.calibration, tried[0].job.data, run.job.data))
    assert len(fit | choose | report) == len(fit) + len(choose) + len(report) == 960
    assert report == set(tiny.sample("evaluation").texts)
    stages.clear()
    assert bench.search(8) == run
    assert stages == []


@pytest.mark.slow
def test_one_file_is_split_and_the_size_objective_prunes(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = write(tmp_path / "one.tsv", tiny.sample("calibration").take(range(100)))
    arguments = ["search", trained, "--max-drop", "7.5", "--objective", "size", "--data", file, "--json", "--out", "o"]
    report = json.loads(CliRunner().invoke(app, list(map(str, arguments))).stdout)
    messages = {finding["message"]: finding["code"] for finding in report["findings"]}
    assert "Fitted on 35 rows, chosen on 35 others and reported on 30." in messages
    assert "too-few-rows" in messages.values()
    runs = wb.Workbench(trained).runs
    passing = {trial["run_id"] for trial in report["trials"] if trial["estimated_drop"] <= 7.5}
    assert report["size_bytes"] == min(run.size_bytes for run in runs if run.id in passing)

    exec(runs[-1].to_python(), {})
    assert (tmp_path / "out" / "model.onnx").read_bytes() == (tmp_path / "o" / "model.onnx").read_bytes()


@pytest.mark.slow
def test_it_says_when_nothing_meets_the_budget(bench):
    run = bench.search(-20)
    assert not run.ok
    assert run.size_bytes is None
    assert "No trial met the budget" in str(run)
    assert any("in float" in trial.label for trial in run.trials)


def test_no_trial_ends_after_the_deadline(bench, monkeypatch):
    """The clock is the test's: the deadline passes as the second trial starts."""
    timers, timer = [], threading.Timer

    def held_back(seconds, stop):
        timers.append((seconds, stop))
        return timer(10**5, stop)

    def progress(stage, _):
        if stage.startswith("Trial 2"):
            timers[0][1]()

    monkeypatch.setattr(trials, "threading", SimpleNamespace(Event=threading.Event, Timer=held_back))
    bench.settings.max_rows = 37  # rows that no other test has left in the cache
    run = bench.search(30, time_budget=1000, progress=progress)
    assert 0 < timers[0][0] <= 950
    assert [trial.label for trial in run.trials] == [run.recipe.label] == ["int8-dynamic + int4 embeddings"]
    assert "The time ran out" in str(run)


def test_with_no_time_for_a_trial_there_is_no_result(bench, stages):
    run = bench.search(1, time_budget=1e-9)
    assert not run.ok
    assert "The time ran out" in str(run)
    assert "write_export" not in stages


@pytest.mark.slow
@pytest.mark.parametrize("fastest", [0, -1])
def test_the_winner_is_the_fastest_of_the_final_race(bench, monkeypatch, fastest):
    raced, tried = [], []

    def race(session, entrants, *_):
        raced.extend(folder for _, folder in entrants)
        return trials.Race(slowdowns=[1 if folder == raced[fastest] else 2 for folder in raced])

    monkeypatch.setattr(trials, "race_runs", race)
    run = bench.search(8, on_run=tried.append)
    assert len(raced) > 1
    assert set(raced) <= {str(x.folder) for x, y in zip(tried, run.trials, strict=True) if y.estimated_drop <= 8}
    assert [run.recipe] == [trial.recipe for trial in tried if str(trial.folder) == raced[fastest]]


@pytest.mark.parametrize(("seconds", "tokens"), [(720, 24_000), (360, 12_000), (120, 3_000), (1, 3_000)])
def test_a_shorter_search_fits_on_less_text(seconds, tokens):
    assert trials.affordable_tokens(seconds, weights=42.5e6) == tokens


@pytest.mark.parametrize("options", [{"max_drop": float("nan")}, {"objective": "fun"}, {"time_budget": 0}])
def test_wrong_goals(bench, options):
    with pytest.raises(wb.WorkbenchError, match=next(iter(options))):
        bench.search(**options)


def test_the_split_is_seeded_stratified_and_free_of_repeats():
    examples = Examples(texts=[f"t{i}" for i in range(100)] + ["T3"], labels=[0] * 90 + [1] * 10 + [0])
    parts = rows.stratified(rows.distinct(examples), [30, 20])
    assert [(len(part.texts), sum(part.labels)) for part in parts] == [(30, 3), (20, 2), (50, 5)]
    assert parts == rows.stratified(rows.distinct(examples), [30, 20])
    assert rows.distinct(examples, avoid=examples.take(range(99))).texts == ["t99"]


def test_the_luckiest_of_many_like_trials_does_not_pass():
    """Twenty trials each lose 1.5 points in truth. By their own scores several are within 1."""
    counts = np.random.default_rng(0).multinomial(800, [0.03, 0.015, 0.955], size=20)
    drops = (counts[:, 0] - counts[:, 1]) / 8
    qualities = [
        SimpleNamespace(drop=drop, rows=800, divergence=2.0, interval=(-1, 3), point=1, own=False) for drop in drops
    ]
    assert (drops <= 1).sum() > 1
    assert min(judge.estimates(qualities)) > 1


def test_a_language_model_is_not_charged_a_whole_row_for_luck():
    quality = SimpleNamespace(drop=1.5, rows=50, divergence=1.0, interval=(1, 2), point=1, own=False)
    assert judge.estimates([quality], TASKS["text-generation"].scorer.answers_per_row) == [1.7]


@pytest.mark.parametrize("edge", [0.1, 0.45, 0.66, 0.9])
def test_the_sparsity_closes_in_on_the_budget(edge):
    drops, sparsity = {}, 0.6
    while sparsity:
        drops[sparsity] = 2 ** ((sparsity - edge - 0.005) / 0.09)
        sparsity = judge.next_sparsity(drops, 1)
    assert len(drops) <= 5
    assert max(sparsity for sparsity, drop in drops.items() if drop <= 1) == pytest.approx(edge, abs=0.011)


def test_the_smaller_file_wins_within_three_percent():
    runs = [SimpleNamespace(id=index, size_bytes=size) for index, size in enumerate((100, 80, 50))]
    assert trials.smallest_of_the_fastest(runs, [1.0, 1.02, 1.04], dict.fromkeys(range(3), 0)) is runs[1]


@pytest.mark.slow
def test_a_wide_enough_encoder_is_narrowed_and_distilled_and_that_resumes_too(open_bench, tmp_path, stages):
    bench, tried = open_bench(tiny.save(tiny.trained(hidden_size=128), tmp_path / "wide"), max_rows=60), []
    run = bench.search(15, objective="size", on_run=tried.append)
    lengths = [trial.recipe.distill_tokens for trial in tried if trial.training]
    assert len(lengths) > 1
    assert lengths == sorted(lengths)
    assert run.recipe.width == 64
    assert run.size_bytes < 0.7 * min(trial.size_bytes for trial in tried if not trial.recipe.width)
    stages.clear()
    assert bench.search(15, objective="size") == run
    assert stages == []


def test_a_wider_budget_or_longer_training_gives_a_narrower_model():
    chosen = [widths.next_width({384: 2.0}, 768, 1.0, allowed) for allowed in (0.5, 1.5, 2.0, 4.0, 99)]
    assert chosen == [736, 512, 384, 224, 192]
    assert widths.loss_left(0.7, 10**4, 10**6) < widths.loss_left(0.7, 10**4, 10**5) < 0.7


@pytest.mark.parametrize(("affordable", "tokens"), [(15e3, 0), (2e5, 200_000), (9e5, 80_000), (1e9, 80_000)])
def test_distillations_grow_until_one_takes_the_time_that_is_left(affordable, tokens):
    assert widths.next_tokens(10_000, affordable, most=10**7) == tokens


def test_two_trials_that_fail_alike_lead_to_a_much_lower_sparsity():
    assert judge.next_sparsity({0.6: 55, 0.46: 45}, 25) in (0.16, 0.18)
