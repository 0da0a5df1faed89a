import functools
import pkgutil
import traceback

import pytest
import tiny
from hypothesis import settings

import workbench as wb
from workbench.errors import WorkbenchError
from workbench.run import Fault
from workbench.worker import Failed, Worker

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """The folder of a tiny model of the named family."""
    return functools.cache(lambda name: tiny.save(tiny.build(name), tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    return tiny.save(tiny.trained(), tmp_path_factory.mktemp("trained"))


@pytest.fixture
def stages(monkeypatch):
    """Runs the real stages in this process, which saves importing torch for each run. Lists those called."""
    called = []

    def call(self, function, *args, on_progress=None):
        called.append(function.rpartition(":")[2])
        try:
            return pkgutil.resolve_name(function)(*args)
        except WorkbenchError:
            raise
        except Exception as error:
            finding = error.finding if isinstance(error, Fault) else None
            raise Failed(f"{type(error).__name__}: {error}", traceback.format_exc(), finding) from error

    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(Worker, "preload", lambda self, module: None)
    monkeypatch.setattr("workbench.measure.latency.SECONDS", 0.01)
    return called


@pytest.fixture
def open_bench(stages, tmp_path):
    return lambda model, **options: wb.Workbench(model, workspace=tmp_path / "workspace", **options)


@pytest.fixture
def bench(open_bench, trained):
    return open_bench(trained)
