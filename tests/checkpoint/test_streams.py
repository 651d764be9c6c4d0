"""The order of a GPU's copy, on simulated streams that run as late as their waits allow."""

import contextlib
import functools

import pytest
import torch
from flexor.checkpoint import writing


class Stream:
    device = None

    def __init__(self):
        self.queue = []
        self.done = 0

    def wait_stream(self, other):
        self.queue.append(functools.partial(other.run, len(other.queue)))

    def run(self, count):
        while self.done < count:
            self.done += 1
            self.queue[self.done - 1]()


class Device:
    """Stands for `torch.cuda`, and for an event."""

    def __init__(self, room):
        self.script = self.current = Stream()
        self.room = room

    def current_stream(self, device):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        self.current = stream
        yield
        self.current = self.script

    def Event(self, blocking):
        return self

    def record(self, stream):
        self.synchronize = functools.partial(stream.run, len(stream.queue))


class Tensor:
    nbytes = 1

    def __init__(self, device, value=None):
        self.device = device
        self.value = value

    def fill_(self, value):
        self.device.current.queue.append(lambda: setattr(self, "value", value))

    def copy_(self, source, non_blocking):
        self.device.current.queue.append(lambda: setattr(self, "value", source.value))
        return self

    def clone(self, memory_format):
        if not self.device.room:
            raise torch.OutOfMemoryError
        self.device.room -= 1
        return Tensor(self.device).copy_(self, True)


@pytest.mark.parametrize(("spare_bytes", "room", "overlapped"), [(0, 9, 0), (2, 9, 2), (9, 9, 4), (9, 1, 1)])
def test_a_copy_reads_what_came_before_it_and_nothing_that_comes_after(monkeypatch, spare_bytes, room, overlapped):
    device = Device(room)
    pairs = [([Tensor(device)], Tensor(device, "stale")) for _ in range(4)]
    for _, source in pairs:
        source.fill_("saved")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", device)
        event = writing.copy_on_side_stream(Stream(), pairs, spare_bytes)
    for _, source in pairs:
        source.fill_("swapped")

    device.script.run(len(device.script.queue))
    assert [target.value for [target], _ in pairs].count(None) == overlapped
    event.synchronize()
    assert [target.value for [target], _ in pairs] == ["saved"] * 4


@pytest.mark.parametrize(
    ("free", "reserved", "cloned", "spare"),
    [(6, 76, 0, 3), (3, 79, 3, 3), (6, 70, 3, 3), (16, 60, 0, 3)],
    ids=["beside the script's cache", "with earlier clones", "after the cache was emptied", "below the peak"],
)
def test_clones_leave_half_of_the_free_memory(monkeypatch, free, reserved, cloned, spare):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 82))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: reserved)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 70)
    assert writing._spare_bytes(None, cloned) == spare
