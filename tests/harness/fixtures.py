"""Fixtures for tests that run agents as processes on this machine."""

import signal
import tempfile
import textwrap
from pathlib import Path

import pytest

from . import Trail
from .libraries import MARKER
from .processes import LocalJob, Process, free_port, signal_tree


@pytest.fixture
def trail():
    with tempfile.TemporaryDirectory() as folder:  # Short, because the agents' sockets are in it.
        yield Trail(Path(folder))


@pytest.fixture
def started(trail):
    """The processes of a test. They are killed after it, and their logs are shown if it failed."""
    processes = []
    yield processes
    for process in processes:
        if process.poll() is None:
            signal_tree(process.pid, signal.SIGKILL)
        process.wait()
    for name, log in {process.name: process.log for process in processes}.items():
        print(f"----- {name}\n{log[-6000:]}")


@pytest.fixture
def run(trail, started):
    """Start one `flexor run`."""

    def start(*arguments, name="node", env=None):
        started.append(Process(trail, name, ["run", *arguments], env))
        return started[-1]

    return start


@pytest.fixture
def node(run):
    """Start one `flexor run` of an elastic job that all of the test's nodes share."""
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=a test/job"]
    patient = "--rdzv-conf=last_call_timeout=60"
    return lambda name, *arguments: run(*rendezvous, patient, *arguments, name=name)


@pytest.fixture
def local(trail, started):
    """Start `flexor local` on a manifest."""

    def start(manifest, gated=False):
        started.append(LocalJob(trail, manifest, gated))
        return started[-1]

    return start


@pytest.fixture
def script(trail):
    """Write a file into the test's folder."""

    def write(source, name="script.py"):
        path = trail.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    return write


@pytest.fixture
def library(script, trail):
    """Install a package, and return the environment that finds it. It notes the process that imports it."""

    def install(name, source=""):
        script(f"import os\nIMPORTED_BY = os.getpid()\n{source}", f"site-packages/{name}/__init__.py")
        return {"PYTHONPATH": str(trail.folder / "site-packages")}

    for number in range(1, 10):
        install(f"first_{number}", MARKER)
        install(f"last_{number}", MARKER)
    return install
