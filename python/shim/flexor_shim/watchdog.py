"""Hang detection: a thread that samples the worker's stack and collectives when `agent/src/watchdog.rs` asks.

Between requests, the same thread measures the worker's busy time and its GPUs' utilization, and listens for Xids.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys

from . import agent
from .flight_recorder import FlightRecorder, PendingCollective
from .straggler import BusyTimeSampler
from .usage import GpuSampler
from .worker_channel import AgentMessage, Connection
from .xid import XidListener

#: How many of the outermost and of the innermost frames are shown.
_OUTER_FRAMES = 4
_INNER_FRAMES = 6

#: The process whose thread is running. A fork inherits this, and not the thread.
_watched_pid = 0


def start(busy_time: BusyTimeSampler) -> None:
    """Watch the calling thread, unless this process already has a watchdog. `threading` does not list its thread."""
    global _watched_pid
    if _watched_pid == os.getpid():
        return
    _watched_pid = os.getpid()
    if (connection := agent.new_connection()) is None:
        return
    os.register_at_fork(after_in_child=connection.close)
    connection.send("watchdog_ready", pid=_watched_pid)
    # A thread inherits the mask, and must not take the script's signals.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with contextlib.suppress(RuntimeError):  # The process may not start more threads.
            _thread.start_new_thread(_run, (connection, _thread.get_ident(), busy_time))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _run(connection: Connection, thread: int, busy_time: BusyTimeSampler) -> None:
    """Serve the agent until the connection closes. The samplers read private parts of PyTorch, so any may raise."""
    gpus = GpuSampler()
    recorder = FlightRecorder()
    xids = XidListener(lambda code, gpu: connection.send("xid", code=code, gpu=gpu))
    while True:
        while not connection.poll(busy_time.next_interval()):
            with contextlib.suppress(Exception):
                xids.follow_devices()
            with contextlib.suppress(Exception):
                if (percent := busy_time.sample()) is not None:
                    connection.send("busy_time", percent=percent)
            with contextlib.suppress(Exception):
                if (percent := gpus.sample()) is not None:
                    connection.send("gpu_utilization", percent=percent)
        if not (messages := connection.receive_pending()):
            return
        # Requests that have piled up get one answer. Two samples in a row would make a moving worker look stuck.
        if AgentMessage.SAMPLE_STACK in messages:
            _send_stack_sample(connection, thread, recorder)


def _send_stack_sample(connection: Connection, thread: int, recorder: FlightRecorder) -> None:
    stack = _format_stack(thread)
    collectives = 0
    waits: list[PendingCollective] = []
    with contextlib.suppress(Exception):
        collectives, waits = recorder.sample(stack)
    connection.send("stack_sample", stack=stack, collectives=collectives, waits=waits)


def _format_stack(thread: int) -> str:
    lines = []
    frame = sys._current_frames().get(thread)
    while frame is not None:
        file = frame.f_code.co_filename.rpartition("site-packages/")[2][-100:]
        lines.append(f"{file}:{frame.f_lineno} in {frame.f_code.co_name[:50]}")
        frame = frame.f_back
    if len(lines) > _INNER_FRAMES + 1 + _OUTER_FRAMES:
        lines[_INNER_FRAMES:-_OUTER_FRAMES] = ["..."]
    return "\n".join(reversed(lines)).encode(errors="replace").decode()
