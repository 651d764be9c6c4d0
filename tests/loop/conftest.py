import threading
import time
from pathlib import Path

import pytest
from checkpoint.conftest import keeper  # noqa: F401
from checkpoint.stored import break_folder
from flexor.runtime.runs.run import history
from harness import wait_for
from harness.fixtures import local, started, trail  # noqa: F401
from harness.launches import Launches


@pytest.fixture(scope="session")
def launches(request, tmp_path_factory):
    return Launches(Path(__file__).with_name("paced.py"), request, tmp_path_factory)


@pytest.fixture(scope="module")
def results(request, launches):
    """Those of the module's `launched`, by size, case and rank."""
    return launches.results(request.module.__name__)


@pytest.fixture
def restart():
    """Returns a function after which this process knows as little of its earlier loops as a new one."""
    return history.clear


@pytest.fixture
def outage(keeper, monkeypatch):  # noqa: F811
    """Returns a function that breaks a folder for what the script's clock takes to be a day."""
    threads = []

    def mend(path):
        try:
            wait_for(lambda: "not reaching storage" in keeper.log, "the failure")
            for days in (1, 2):  # The script may not have begun to wait yet.
                monkeypatch.setattr("time.monotonic", lambda now=time.monotonic, days=days: now() + 86400 * days)
                time.sleep(0.6)
        finally:
            path.unlink()

    def begin(path):
        path.mkdir(exist_ok=True)
        break_folder(path)
        threads.append(threading.Thread(target=mend, args=[path]))
        threads[0].start()

    yield begin
    threads[0].join()
    assert "not reaching storage" in keeper.log


@pytest.fixture(autouse=True)
def _expect_loops_without_a_path(recwarn):
    """Keeps their warning out of the report."""
