import os
import subprocess
import sys
import threading

import psutil
import pytest

import workbench as wb
from workbench.worker import Failed, Worker


@pytest.fixture
def worker():
    worker = Worker(threads=1)
    yield worker
    worker.close()


def test_noise_stays_in_the_worker_and_progress_comes_out(worker, capfd):
    heard = []
    worker.call("builtins:print", "noise")
    worker.call("warnings:warn", "noise")
    worker.call("workbench.progress:report", "half", 0.5, on_progress=lambda *state: heard.append(state))
    assert heard == [("half", 0.5)]
    assert capfd.readouterr() == ("", "")


def test_an_error_keeps_its_traceback(worker):
    with pytest.raises(Failed, match="ValueError") as caught:
        worker.call("builtins:int", "x")
    assert "Traceback" in caught.value.trace


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGKILL")
def test_a_killed_worker_costs_one_call(worker):
    with pytest.raises(Failed) as caught:
        worker.call("os:kill", worker.call("os:getpid"), 9)
    assert caught.value.finding.code == "out-of-memory"
    assert worker.call("operator:add", 1, 2) == 3


def test_no_worker_outlives_its_parent():
    code = "from workbench.worker import Worker; w = Worker(1); print(w.call('os:getpid'), flush=True);"
    with subprocess.Popen([sys.executable, "-c", code + "w.call('time:sleep', 600)"], stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    _, alive = psutil.wait_procs([child], timeout=20)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_cancel_stops_the_run_and_leaves_nothing_half_done(trained, tmp_path):
    bench, before = wb.Workbench(trained, workspace=tmp_path), psutil.Process().children()
    with pytest.raises(wb.Cancelled):
        bench.run(progress=lambda *_: threading.Timer(0.3, bench.cancel).start())
    assert bench.runs == []
    assert all((entry / "result.json").exists() for entry in bench.store.cache.folder.iterdir())
    assert psutil.Process().children() == before
