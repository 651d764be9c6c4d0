"""The warm standby: an interpreter that has made the script's imports, and forks workers on request.

It is started with the worker's own command line, and runs inside `sitecustomize`. A fork becomes a worker by
returning from there, so the interpreter itself runs the script, with its own `sys.argv`, `__main__` and exit.

A standby never imports anything more. A fork of it tries each import, and becomes the next standby if that goes
well. The other end is `agent/src/standby/handle.rs`.
"""

from __future__ import annotations

import ctypes
import gc
import json
import os
import signal
import socket
import sys
import time
from typing import Any, NoReturn

from . import command_line, health_check, hooks, imports, rng, tracing
from .forks import fork
from .imports import Changes
from .namespaces import Baseline
from .preload import Preload, UnsafeImport, is_needed
from .prologue import Prologue
from .warm_imports import WarmImports, restart_without

PLAN = "FLEXOR_STANDBY_PLAN"
PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15
PR_GET_NAME = 16
#: A scheduler such as Slurm may send these to every process of a job. They are meant for the workers.
WORKERS_SIGNALS = {signal.SIGUSR1, signal.SIGUSR2}
#: A fork that has imported for this long takes no more, so that workers get the benefit and a rejection loses little.
TRIAL_SECONDS = 1.0

_prctl = ctypes.CDLL(None).prctl


def serve() -> None:
    """Serve the agent. This returns only in a fork that is to run the script."""
    Standby(json.loads(os.environ.pop(PLAN))).serve()


class Standby:
    def __init__(self, plan: dict[str, Any]) -> None:
        self.varying: list[str] = plan["varying"]
        self.socket = socket.socket(fileno=plan["socket"])
        self.socket.set_inheritable(False)
        self.agent_pid = os.getppid()
        self.environment = dict(os.environ)
        self.signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, WORKERS_SIGNALS)
        self.name = ctypes.create_string_buffer(16)
        _prctl(PR_GET_NAME, self.name)
        _prctl(PR_SET_NAME, b"flexor-standby")

        imports.is_installed(__file__)  # Its first call reads files, which no import's trace must see.
        hooks.install()
        tracing.start()
        self.first_entry = [entry] if (entry := command_line.first_path_entry()) else []
        sys.path[:0] = self.first_entry
        self.prologue = Prologue()
        self.baseline = Baseline(self.prologue.packages)
        self.preloads: list[Preload] = []
        #: Those to share with other pods. One that depends on a worker's changes to its environment stays private.
        self.shareable: list[Preload] = []
        #: How many of the imports that this process was forked for have succeeded.
        self.done = 0

    def serve(self) -> None:
        self.report_ready()
        while True:
            message, fds, _, _ = socket.recv_fds(self.socket, 1 << 18, 2)
            request: dict[str, Any] = json.loads(message)
            if request["request"] == "import" and not any(map(is_needed, [request["target"], *request["more"]])):
                self.send("not_needed")
            elif self.fork_for_agent():
                if request["request"] == "import":
                    self.socket = socket.socket(fileno=fds.pop())
                    self.socket.set_inheritable(False)
                    self.try_imports(request)
                    continue
                tracing.stop()
                if request["request"] == "store":
                    _serve_store(fds[0])
                for stream, fd in enumerate(fds, start=1):
                    os.dup2(fd, stream)
                    os.close(fd)
                if request["request"] == "health_check":
                    os.environ.update(request["env"])
                    health_check.run()
                return self.become_worker(request["env"], request["local_rank"])
            for fd in fds:
                os.close(fd)

    def report_ready(self) -> None:
        gc.freeze()  # Otherwise each worker's first collection would copy every page.
        shareable = [preload.target for preload in self.shareable]
        script = None if self.preloads else self.prologue.plan()
        self.send(
            "ready",
            done=self.done,
            script=script,
            imports=shareable,
            can_serve_store=_can_serve_store(),
            may_save=self.prologue.may_save,
        )

    def try_imports(self, request: dict[str, Any]) -> None:
        began = time.monotonic()
        self.done = 0
        for target in [request["target"], *request["more"]]:
            if is_needed(target):
                self.try_import(target, request)
            self.done += 1
            if time.monotonic() > began + TRIAL_SECONDS:
                break
        self.report_ready()

    def try_import(self, target: str, request: dict[str, Any]) -> None:
        """Make the import as the script would. This returns only if workers can use the result."""
        env: Changes | None = request["env"]
        cold: list[str] = request["cold"]

        def refuse_cold_modules(name: str) -> None:
            if name in cold:
                self.reject(preload, f"imports {name}", cold, is_consequence=True)

        imports.apply(imports.changes(os.environ, self.environment))
        for earlier in self.preloads:
            imports.apply(earlier.writes)
        expected = {**os.environ, **self.prologue.env}
        imports.apply(self.prologue.env if env is None else env)
        private = imports.changes(expected, os.environ) if request["follows_code"] else {}

        preload = Preload(target, request["follows_code"], refuse_cold_modules)
        try:
            preload.load(self.baseline, self.varying, request["changed_settings"])
        except UnsafeImport as why:
            self.reject(preload, str(why), cold)
        reused = imports.with_parents([*preload.trace.reused, *preload.modules])
        preload.needs = [
            earlier for earlier in self.preloads if reused & earlier.modules.keys() or reused & earlier.replaced.keys()
        ]
        self.preloads.append(preload)
        if not any(map(preload.reads, private)) and set(self.shareable).issuperset(preload.needs):
            self.shareable.append(preload)

    def reject(self, preload: Preload, why: str, cold: list[str], is_consequence: bool = False) -> NoReturn:
        """Say why workers must make this import themselves, and which of its own imports are still worth trying."""
        importers = preload.trace.importers

        def is_cold(name: str) -> bool:
            return not imports.with_parents([name]).isdisjoint([*cold, preload.target])

        # A `from` statement is tried again module by module, which names the cause more exactly.
        is_statement = ":" in preload.target
        direct = [name for name, by in importers.items() if (by not in importers if is_statement else is_cold(by))]
        found = [name for name in direct if imports.is_installed(imports.location(preload.trace.found.get(name)))]
        self.send(
            "rejected",
            done=self.done,
            why=why[:300],
            seconds=preload.seconds,
            dependencies=[name for name in found if not is_cold(name)][:500],
            is_consequence=is_consequence or (is_statement and bool(found)),
        )
        while True:  # The agent ends this process, once it has read that.
            signal.pause()

    def fork_for_agent(self) -> bool:
        """Fork twice, so that the agent adopts the new process and sees it end. True in that process."""
        sys.stdout.flush()
        if middle := fork():
            os.waitpid(middle, 0)
            return False
        os.setsid()  # The agent may end this standby's group as soon as it has the answer.
        middle = os.getpid()
        try:
            pid = fork()
        except OSError:
            os._exit(1)
        if pid:
            self.send("forked", pid=pid)
            os._exit(0)

        os.setsid()
        while os.getppid() == middle:
            time.sleep(0.0005)
        self.socket.close()
        _prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != self.agent_pid:
            os._exit(1)
        return True

    def become_worker(self, env: dict[str, str], local_rank: int) -> None:
        _prctl(PR_SET_NAME, self.name)
        signal.pthread_sigmask(signal.SIG_SETMASK, self.signal_mask)
        sys.argv[:] = command_line.with_local_rank(sys.argv, str(local_rank))
        rng.reseed()
        imports.apply(imports.changes(os.environ, {**self.environment, **env}))
        WarmImports(self.preloads).install()
        is_edited = self.prologue.is_outdated()
        for entry in set(self.first_entry).intersection(sys.path):
            sys.path.remove(entry)  # The interpreter adds it.
        hooks.start()
        if is_edited and self.preloads:
            restart_without(self.preloads[0], "was imported for a script that has been edited since", is_outdated=True)

    def send(self, event: str, **fields: object) -> None:
        self.socket.send(json.dumps({"event": event, **fields}).encode())


def _can_serve_store() -> bool:
    store = getattr(sys.modules.get("torch.distributed"), "TCPStore", None)
    return store is not None and "master_listen_fd" in (store.__init__.__doc__ or "") + (store.__doc__ or "")


def _serve_store(fd: int) -> NoReturn:
    """Serve an empty TCPStore on a socket that already listens, until the agent ends this process."""
    try:
        _prctl(PR_SET_NAME, b"flexor-store")
        listener = socket.socket(fileno=fd)
        host = "::1" if listener.family == socket.AF_INET6 else "127.0.0.1"
        bound, port = listener.getsockname()[:2]
        _store = sys.modules["torch"].distributed.TCPStore(
            host if bound in ("::", "0.0.0.0") else bound,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        while True:
            signal.pause()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(1)
