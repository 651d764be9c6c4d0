"""One of the processes of ``sanitize.py``: pytest on a share of the GPU tests, until it is told to stop."""

import _thread
import json
import pathlib
import signal
import sys
import threading
from collections.abc import Generator

import pytest


class Lane:
    """A pytest plugin. It keeps ``journal`` up to date, since a process that crashes or is killed reports nothing.

    Each line of the journal is a JSON object: ``tests`` lists those of all lanes, ``test`` and ``outcome`` follow one
    of this lane's, and ``ended`` says that pytest came to an orderly end.

    The lane stops once ``stop_file`` exists. A signal to its process group would reach the checker too.
    """

    def __init__(self, number: int, lanes: int, journal: str, stop_file: str, only: list[str] | None) -> None:
        self.number = number
        self.lanes = lanes
        self.only = only
        self.journal = pathlib.Path(journal)
        self.stop_file = pathlib.Path(stop_file)
        self.stopping = False
        self.outcome = "passed"

    @pytest.hookimpl(trylast=True)  # after -k and -m
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        """Lane 0 has the large tests and the graphs. The others are dealt out to the other lanes."""
        if session.testsfailed:  # a file did not import, so a list would lack its tests
            return
        tests = [item for item in items if needs_a_gpu(item) and (self.only is None or item.nodeid in self.only)]
        if unknown := set(self.only or ()) - {item.nodeid for item in tests}:
            raise pytest.UsageError(f"--only lists {min(unknown)}, which is not among the GPU tests selected")
        self.write(tests=[item.nodeid for item in tests])
        shares: list[list[pytest.Item]] = [[] for _ in range(self.lanes)]
        for number, item in enumerate(tests):
            apart = item.get_closest_marker("large") or item.get_closest_marker("graph")
            shares[0 if apart else 1 + number % (self.lanes - 1)].append(item)
        items[:] = shares[self.number]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """Interrupts the test at hand when told to: the checker vouches only for a process that ends by itself."""
        done = threading.Event()

        def watch() -> None:
            while not self.stop_file.exists():
                if done.wait(0.1):
                    return
            self.stopping = True
            session.shouldstop = "out of time"
            _thread.interrupt_main()

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
        watcher = threading.Thread(target=watch)
        try:
            watcher.start()
            return (yield)
        finally:
            done.set()
            if watcher.is_alive():  # so that no interrupt comes later, where pytest would not catch it
                watcher.join()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.outcome = "passed"
        self.write(test=nodeid, outcome="started")

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self.stopping:  # The interrupt may have turned into another error on its way up.
            return
        if report.failed:
            print(f"\n{report.longreprtext}", flush=True)
        if self.outcome != "failed" and not report.passed:
            self.outcome = report.outcome
        if report.failed or report.when == "teardown":
            self.write(test=report.nodeid, outcome=self.outcome)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.stopping and session.exitstatus == pytest.ExitCode.INTERRUPTED:
            session.exitstatus = pytest.ExitCode.OK
        self.write(ended=True)

    def write(self, **entry: object) -> None:
        with self.journal.open("a") as file:
            print(json.dumps(entry), file=file)


def needs_a_gpu(item: pytest.Item) -> bool:
    if not isinstance(item, pytest.Function):
        return False
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("target", "cpu") != "cpu" or not {"gpu", "hopper"}.isdisjoint(item.fixturenames)


if __name__ == "__main__":
    settings = json.loads(pathlib.Path(sys.argv[1]).read_text())
    sys.exit(pytest.main(sys.argv[2:], plugins=[Lane(**settings)]))
