"""Nothing is fitted on the rows that are scored. These tests settle jobs in this process, and run no model."""

import json
import shutil
import threading
from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

import workbench as wb
from workbench.pipeline import new_run, run_recipe
from workbench.pipeline.rows import kept_apart
from workbench.pipeline.search import rows as search_rows
from workbench.pipeline.settings import Settings
from workbench.ui.listing import difference
from workbench.workspace import Session, Store

FLOAT = wb.Recipe()
DYNAMIC = wb.Recipe(quantize="int8-dynamic")
STATIC = wb.Recipe(quantize="int8-static")
PRUNED = wb.Recipe(prune="structured", sparsity=0.3)
RECORDS = [{"text": f"review number {row} of the film", "label": int(row % 4 == 0)} for row in range(200)]


class InProcess(Session):
    def call(self, title, work, **_):
        return work()


def session_in(folder):
    store = Store(folder / "workbench-runs")
    return InProcess(store.cache, threading.Event(), lambda *_: None, store)


@pytest.fixture
def session(tmp_path):
    return session_in(tmp_path)


@pytest.fixture(scope="module")
def model(family):
    return str(family("bert"))


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    tiny.seeing("vit", folder)
    return str(folder)


def write(path, content):
    path.write_text(json.dumps(content))
    return path


def pictures(folder, shades):
    folder.mkdir(parents=True)
    for shade in shades:
        Image.new("L", (4, 4), shade).save(folder / f"{folder.name}-{shade}.png")
    return folder


def settled(session, recipe, *model, **settings):
    return kept_apart(session, Settings(*model, **settings).job(session), recipe)


def sides(session, job):
    return session.file_of(job.calibration).load(), session.file_of(job.data).load()


def said(job):
    return " ".join(note.message for note in job.notes)


def test_a_stratified_share_is_set_aside_with_all_its_duplicates(session, model):
    shouted = [record | {"text": record["text"].upper()} for record in RECORDS]
    job = settled(session, PRUNED, model, data=RECORDS + shouted)
    fitted, scored = sides(session, job)
    assert (len(fitted.texts), fitted.labels) == (50, None)
    assert not set(map(str.lower, fitted.texts)) & set(map(str.lower, scored.texts))
    assert Counter(scored.labels) == {0: 2 * 113, 1: 2 * 37}
    assert "50 of the data's 400 rows were set aside at random to fit on, and this run was scored on 300" in said(job)


@pytest.mark.parametrize("recipe", [FLOAT, DYNAMIC, wb.Recipe(prune="magnitude", sparsity=0.3)])
def test_a_recipe_that_at_most_smooths_is_scored_on_every_row(session, model, recipe):
    job = settled(session, recipe, model, data=RECORDS)
    assert (job.data.count, job.calibration.name) == (200, "bundled sample")
    assert ("Smoothing was fitted on the bundled sample" in said(job)) == (recipe is DYNAMIC)


def test_too_few_rows_are_not_divided(session, model):
    job = settled(session, STATIC, model, data=RECORDS[:59])
    assert (job.data.count, job.calibration.name) == (59, "bundled sample")
    assert "too few rows" in said(job)


@pytest.mark.parametrize("calibration", [None, RECORDS, RECORDS[150:] + [{"text": f"other {n}"} for n in range(40)]])
def test_a_job_is_settled_alike_whatever_recipe_it_had_before(session, model, calibration):
    job = Settings(model, RECORDS[:180], calibration).job(session)
    for recipe in (FLOAT, DYNAMIC, STATIC):
        for before in (FLOAT, DYNAMIC, PRUNED):
            assert kept_apart(session, kept_apart(session, job, before), recipe) == kept_apart(session, job, recipe)


def test_runs_on_a_part_and_on_the_whole_share_a_plot(session, model):
    whole, part = (new_run(settled(session, x, model, data=RECORDS), x) for x in (FLOAT, PRUNED))
    other = new_run(settled(session, PRUNED, model, data=RECORDS[1:]), PRUNED)
    assert (difference(part, whole), difference(part, other)) == (None, "other data")


def test_rows_in_both_files_are_not_fitted_on(session, model, tmp_path):
    data = write(tmp_path / "data.json", RECORDS[:120])
    job = settled(session, STATIC, model, data=data, calibration=RECORDS[100:])
    fitted, scored = sides(session, job)
    assert (set(fitted.texts), len(scored.texts)) == ({record["text"] for record in RECORDS[120:]}, 120)
    assert "20 of the 100 calibration rows are also scored" in said(job)
    alone = settled(session, STATIC, model, data=data)
    for same in (data, shutil.copy(data, tmp_path / "copy.json")):
        twice = settled(session, STATIC, model, data=data, calibration=same)
        assert (twice.data, twice.calibration) == (alone.data, alone.calibration)


def test_the_training_split_is_fitted_on_by_a_run_and_by_a_search(session, model, tmp_path):
    data = write(tmp_path / "data.json", {"train": RECORDS[:150], "test": RECORDS[149:]})
    train, test = ({record["text"] for record in part} for part in (RECORDS[:149], RECORDS[149:]))
    job = settled(session, DYNAMIC, model, data=data)
    assert [set(side.texts) for side in sides(session, job)] == [train, test]
    assert "fitted on 149 rows of the training split" in said(job)
    trial, report = search_rows.split(session, Settings(model, data), 600)
    fitted, chosen = sides(session, trial)
    assert (sorted(fitted.texts + chosen.texts), chosen.labelled) == (sorted(train), True)
    assert set(sides(session, report)[1].texts) == test
    assert [kept_apart(session, job, PRUNED) for job in (trial, report)] == [trial, report]


def test_pictures_are_told_apart_by_their_content(session, vit, tmp_path):
    pictures(tmp_path / "data" / "train", range(25))
    pictures(tmp_path / "data" / "test", range(20, 60))
    for data, counts in ((tmp_path / "data", (20, 40)), (tmp_path / "data" / "test", (20, 20))):
        fitted, scored = sides(session, settled(session, STATIC, vit, data=data))
        assert (len(fitted.texts), len(scored.texts)) == counts
        assert not set(fitted.checksums) & set(scored.checksums)


def test_a_module_has_no_sample_so_it_smooths_on_rows_that_are_set_aside(session):
    rows = np.arange(40, dtype=np.float32).reshape(10, 4)
    given = {"model": torch.nn.Linear(4, 2), "example_inputs": (torch.ones(1, 4),)}
    assert settled(session, FLOAT, data=rows, **given).data.count == 10
    fitted, scored = sides(session, settled(session, DYNAMIC, data=rows, **given))
    assert len(fitted.checksums) == len(set(scored.checksums) - set(fitted.checksums)) == 5
    assert settled(session, DYNAMIC, data=rows[:4], calibration=rows[2:], **given).calibration.count == 6
    with pytest.raises(wb.WorkbenchError, match="too few different rows"):
        settled(session, DYNAMIC, data=rows[:1], **given)


def test_documents_that_queries_are_cut_from_are_not_fitted_on(session, model):
    settings = Settings(model, [record["text"] for record in RECORDS], task="embeddings")
    jobs = [kept_apart(session, settings.job(session), PRUNED), *search_rows.split(session, settings, 600)]
    for fitted, scored in (sides(session, job) for job in jobs):
        assert (len(fitted.texts), len(scored.texts)) == (50, 150)
        assert not set(fitted.texts) & {*scored.texts, *(query.text for query in scored.queries)}
        assert {query.source for query in scored.queries} <= set(scored.ids)


@pytest.mark.parametrize("kind", ["memory", "file", "splits"])
def test_the_files_in_a_runs_python_give_its_rows(session, model, tmp_path, kind):
    content = {"train": RECORDS[:100], "test": RECORDS[100:]} if kind == "splits" else RECORDS
    job = settled(session, PRUNED, model, data=content if kind == "memory" else write(tmp_path / "a.json", content))
    data, calibration = (rows.file(session.store.folder) for rows in (job.data, job.calibration))
    again = settled(session, PRUNED, model, data=data, calibration=calibration)
    assert sides(session, again) == sides(session, job)


def test_absent_rows_come_back_from_the_present_data(session, model, tmp_path):
    settings = Settings(model, write(tmp_path / "a.json", RECORDS))
    jobs = [kept_apart(session, settings.job(session), recipe) for recipe in (DYNAMIC, PRUNED)]
    for job in (*jobs, *search_rows.split(session, settings, 600)):
        settings.job_of(session, job)
        before = sides(session, job)
        shutil.rmtree(session.store.folder / "examples")
        assert Settings(model, RECORDS[:70]).job_of(session, job) == job
        assert not session.store.path_of(job.data).exists()
        assert sides(session, Settings(model, RECORDS).job_of(session, job)) == before


def test_pictures_are_found_after_the_project_is_renamed(vit, tmp_path, monkeypatch):
    pictures(tmp_path / "old" / "pets", range(3))
    monkeypatch.chdir(tmp_path / "old")
    job = settled(session_in(tmp_path / "old"), FLOAT, vit, data="pets")
    monkeypatch.chdir(tmp_path)
    session = session_in((tmp_path / "old").rename(tmp_path / "new"))
    monkeypatch.chdir(tmp_path / "new")
    assert len(list(sides(session, job)[1].files())) == 3
    assert settled(session, FLOAT, vit, data="pets") == job
    moved = (tmp_path / "new" / "pets").rename(tmp_path / "animals")
    assert sides(session, Settings(vit, moved).job_of(session, job))[1].folder == moved


@pytest.mark.parametrize("rerun", [False, True])
def test_a_stored_run_takes_the_present_names(session, model, tmp_path, rerun):
    folder = shutil.copytree(model, tmp_path / "old-model")
    data = write(tmp_path / "old.json", [*RECORDS, {"text": "", "label": 0}])
    stored = session.store.add(new_run(settled(session, PRUNED, str(folder), data=data), PRUNED), [])
    settings = Settings(str(folder.rename(tmp_path / "new-model")), data.rename(tmp_path / "new.json"))
    run = run_recipe(session, settings.job_of(session, stored.job) if rerun else settings.job(session), PRUNED)
    assert (run.id, run.job.model.name, run.job.data.name) == (stored.id, settings.model, str(settings.data))
    assert "old.json" not in run.model_dump_json()
    assert session.store.runs() == [run]
