"""Agents and local jobs as processes on this machine."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
from pathlib import Path

import psutil

from . import FLEXOR, wait_for

# Below those that the kernel hands out, and apart from the other test process's, so that one stays free until used.
_FIRST_PORT = 20_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 12)
_ports = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 1000))


def free_port():
    for port in _ports:
        with contextlib.suppress(OSError), socket.socket() as trial:
            trial.bind(("", port))
            return port


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def listening_sockets(process):
    """The family, type and address of each. Those of Unix include paths that its connections share with a listener."""
    bound = (it for it in process.net_connections("all") if it.laddr and not it.raddr and it.type != socket.SOCK_DGRAM)
    return {(it.family, it.type, it.laddr) for it in bound}


def signal_tree(pid, signal):
    """Signal a process and all below it, as the loss of a machine would."""
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal)


class Process(subprocess.Popen):
    def __init__(self, trail, name, arguments, env=None):
        self.name = name
        self._log = trail.folder / f"{name}.log"
        env = {**os.environ, "TRAIL": str(trail.folder), "TMPDIR": str(trail.folder), "POD_NAME": name, **(env or {})}
        with self._log.open("a") as log:
            super().__init__([FLEXOR, *map(str, arguments)], stdout=log, stderr=log, env=env, cwd=trail.folder)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def code(self):
        return self.wait(120)

    def is_connected(self):
        return any(each.status == psutil.CONN_ESTABLISHED for each in psutil.Process(self.pid).net_connections())

    def standby(self):
        children = psutil.Process(self.pid).children()
        return next((child for child in children if child.name() == "flexor-standby"), None)


class LocalJob(Process):
    def __init__(self, trail, manifest, gated=False):
        self.manifest = manifest
        self._folder = trail.folder
        self._is_gated = gated
        self.save()
        python_path = filter(None, [str(Path(__file__).with_name("gate")), os.environ.get("PYTHONPATH")])
        env = {"PYTHONPATH": os.pathsep.join(python_path)} if gated else None
        super().__init__(trail, "local", ["local", "job.json", "--status-file", "status.json"], env)

    @contextlib.contextmanager
    def newcomers_held(self):
        """No new pod joins meanwhile. A round that has taken no step would give way to one at once."""
        assert self._is_gated, "start the job with `gated=True`"
        (self._folder / "admitted.new").write_text(" ".join(self.pods))
        admitted = (self._folder / "admitted.new").replace(self._folder / "admitted")
        try:
            yield
        finally:
            admitted.unlink()

    def save(self):
        (self._folder / "job.new").write_text(json.dumps(self.manifest))
        (self._folder / "job.new").replace(self._folder / "job.json")

    def scale(self, replicas):
        self.manifest["spec"]["replicaSpecs"]["worker"]["replicas"] = replicas
        self.save()

    def _read(self):
        path = self._folder / "status.json"
        wait_for(path.exists, "the status file")
        return json.loads(path.read_text())

    @property
    def status(self):
        return self._read()["status"]

    @property
    def pods(self):
        return self._read()["pods"]
