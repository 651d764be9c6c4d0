import os
import socket
import subprocess
import tempfile
from pathlib import Path

import flexor
import pytest
from harness import FLEXOR, s3
from harness.fixtures import local, node, run, script, started, trail  # noqa: F401


class Keeper:
    """The keeper of this process's snapshots, which a test can replace with one whose memory is empty."""

    def __init__(self, monkeypatch, log):
        self._monkeypatch = monkeypatch
        self._log = log
        self._stores = []
        self.start()

    @property
    def log(self):
        return self._log.read_text()

    def start(self, *wrapper):
        path = Path(tempfile.mkdtemp(), "s")
        self._line, theirs = socket.socketpair()
        with theirs, self._log.open("a") as log:
            command = [*wrapper, FLEXOR, "checkpoint", "keep", path, "--peer=127.0.0.1"]
            self.process = subprocess.Popen(command, stdin=theirs, stderr=log)
        assert self._line.recv(1), self.log
        self._socket = path
        self._monkeypatch.setenv("FLEXOR_KEEPER", str(path))

    def slots(self):
        folder = Path(f"/proc/{self.process.pid}/fd")
        return sum("flexor-snapshot" in os.path.realpath(file) for file in folder.iterdir())

    def open(self, path, **options):
        """A Checkpointer as a restarted worker would make it: the last one has gone."""
        self._close_stores()
        self._monkeypatch.setenv("FLEXOR_KEEPER", str(self._socket))
        self._stores.append(flexor.Checkpointer(path, **options))
        return self._stores[-1]

    def finish(self):
        """End it as the script's exit does, and return its exit code."""
        self._close_stores()
        self._line.shutdown(socket.SHUT_WR)
        return self.process.wait(60)

    def kill(self):
        self._close_stores()
        self.process.kill()
        self.process.wait()
        self._line.close()
        self._socket.unlink(missing_ok=True)

    def lose_memory(self, *wrapper):
        self.kill()
        self.start(*wrapper)

    def _close_stores(self):
        while self._stores:
            self._stores.pop().close()


@pytest.fixture
def keeper(monkeypatch, tmp_path_factory):
    keeper = Keeper(monkeypatch, tmp_path_factory.mktemp("keeper") / "log")
    yield keeper
    keeper.kill()
    print(keeper.log)


@pytest.fixture
def rival(monkeypatch, tmp_path_factory):
    """The keeper of another run."""
    keeper = Keeper(monkeypatch, tmp_path_factory.mktemp("rival") / "log")
    yield keeper
    keeper.kill()
    print(keeper.log)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    server = s3.Server(tmp_path_factory.mktemp("s3"))
    yield server
    server.stop()


@pytest.fixture
def link(s3_server, monkeypatch):
    link = s3.Link(s3_server)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in link.variables.items():
        monkeypatch.setenv(name, value)
    yield link
    link.close()


@pytest.fixture
def bucket(link, tmp_path):
    """A path on S3 for this test alone."""
    return f"s3://{s3.BUCKET}/{tmp_path.name}"


@pytest.fixture(params=["folder", "s3"])
def path(request, tmp_path):
    return request.getfixturevalue("bucket") if request.param == "s3" else str(tmp_path / "saved here é")
