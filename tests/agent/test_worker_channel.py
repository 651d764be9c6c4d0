"""The workers' end of the channel to the agent: against a stand-in for the agent, and against the real one."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap

import pytest
from harness import ROOT, wait_for

PYTHONPATH = f"{ROOT / 'python'}:{ROOT / 'python' / 'shim'}"


class FakeAgent:
    """Runs one worker, and plays the agent on the first connection that it opens."""

    def __init__(self, folder, cleanup):
        self._path = folder / "agent.sock"
        self._cleanup = cleanup

    def start(self, source):
        listener = self._cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        listener.settimeout(60)
        listener.bind(str(self._path))
        listener.listen()
        self.worker = self._cleanup.enter_context(start_worker(source, f"7:{self._path}"))
        self._cleanup.callback(self.worker.kill)
        self.connection = self._cleanup.enter_context(listener.accept()[0])
        self.connection.settimeout(60)
        assert self.receive() == {"type": "hello", "worker": 7}

    def receive(self):
        return json.loads(self.connection.recv(1 << 17))

    def send(self, kind):
        self.connection.send(json.dumps({"type": kind}).encode())

    def finish(self):
        output, _ = self.worker.communicate("", timeout=60)
        assert self.worker.returncode == 0
        return output


def start_worker(source, address):
    """With `-S` the shim does not start by itself."""
    env = {**os.environ, "PYTHONPATH": PYTHONPATH, "FLEXOR_WORKER_CHANNEL": address}
    command = [sys.executable, "-S", "-c", textwrap.dedent(source)]
    return subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@pytest.fixture
def agent(trail):
    with contextlib.ExitStack() as cleanup:
        yield FakeAgent(trail.folder, cleanup)


def test_threads_and_a_signal_handler_wait_at_once_and_their_messages_stay_whole(agent):
    agent.start("""
        import signal, threading
        from flexor_shim import agent, worker_channel

        worker_channel.TIMEOUT_S = 600  # So that only an answer ends a wait.
        agent.start()
        agent.send("step_end", steps=1)

        def wait(*_):
            agent.send_and_wait("save_begin", padding="x" * 100_000)

        signal.signal(signal.SIGUSR1, wait)
        for _ in range(8):
            threading.Thread(target=wait).start()
        wait()
    """)
    assert agent.receive() == {"type": "step_end", "steps": 1}
    messages = [agent.receive() for _ in range(9)]
    agent.worker.send_signal(signal.SIGUSR1)
    messages.append(agent.receive())
    assert messages == [{"type": "save_begin", "padding": "x" * 100_000}] * 10
    for _ in messages:
        agent.send("proceed")
    agent.finish()


def test_steps_do_not_wait_for_an_agent_that_reads_nothing(agent):
    agent.start("""
        from flexor_shim import agent, worker_channel

        worker_channel.TIMEOUT_S = 600
        agent.start()
        for step in range(20_000):
            agent.send_nowait("step_end", steps=step)
    """)
    agent.finish()


@pytest.mark.parametrize("address", ["", "nonsense", "7:{folder}/absent.sock"])
def test_training_goes_on_with_no_agent_to_reach(address, trail):
    source = """
        from flexor.runtime import agent as package
        from flexor_shim import agent as shim

        shim.start()
        shim.send_and_wait("step_begin")
        channel = package.LoopChannel()
        channel.begin(0, 1)
        assert not channel.wants_pause()
        channel.pause()
        package.begin_save(1)(True)
        package.announce_strategy({})
        channel.close()
    """
    with start_worker(source, address.format(folder=trail.folder)) as worker:
        assert worker.wait(60) == 0


def test_a_loop_keeps_a_request_that_follows_its_release_and_outlives_its_agent(agent):
    agent.start("""
        import sys
        from flexor.runtime.agent import LoopChannel

        channel = LoopChannel()
        channel.begin(10, 20)
        for _ in range(3):
            channel.pause()
            sys.stdin.readline()
            print(channel.wants_pause(), flush=True)
    """)
    assert agent.receive() == {"type": "loop_begin", "first_step": 10, "total_steps": 20, "in_place": None}
    for answers, expected in [(["pause", "proceed"], "False\n"), (["proceed", "pause"], "True\n")]:
        assert agent.receive() == {"type": "loop_paused"}
        for answer in answers:
            agent.send(answer)
        print(file=agent.worker.stdin, flush=True)
        assert agent.worker.stdout.readline() == expected
    agent.connection.close()
    assert agent.finish() == "False\n"


def test_requests_for_a_stack_that_have_piled_up_get_one_sample(agent):
    agent.start("""
        import sys, threading, types
        from flexor_shim import agent, watchdog

        def next_interval():
            if not sys.stdin.readline():
                finished.set()
            return 600

        finished = threading.Event()
        agent.start()
        watchdog.start(types.SimpleNamespace(next_interval=next_interval))
        finished.wait()
    """)
    assert agent.receive() == {"type": "watchdog_ready", "pid": agent.worker.pid}
    for _ in range(3):
        agent.send("sample_stack")
    print(file=agent.worker.stdin, flush=True)
    assert "in <module>" in agent.receive()["stack"]
    agent.finish()
    assert agent.connection.recv(1 << 17) == b""


def test_a_package_with_no_shim_is_paused_before_a_planned_stop(run, script):
    worker = script(f"""
        import sys, time
        sys.path.insert(0, {str(ROOT / "python")!r})
        from flexor.runtime.agent import LoopChannel

        assert "flexor_shim" not in sys.modules
        channel = LoopChannel()
        channel.begin(0, 1)
        print("training", flush=True)
        while not channel.wants_pause():
            time.sleep(0.01)
        print("pausing", flush=True)
        while True:
            channel.pause()
    """)
    node = run("--no-python", "--shutdown-timeout=600", sys.executable, "-I", worker)
    wait_for(lambda: "training" in node.log, "the loop")
    node.terminate()
    assert node.code() == 143 and "pausing" in node.log
