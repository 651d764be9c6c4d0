"""The queue as one plain Python process sees it."""

import contextlib
import gc
import itertools
import json
import signal
import socket
import subprocess
import sys
import threading

import pytest
import torch
from flexor.shards import PoisonedShardError, Shard, ShardError, Shards, _connection
from flexor.shards.torch import ShardedDataset
from harness import FLEXOR


@pytest.fixture(autouse=True)
def own_queue(monkeypatch):
    monkeypatch.setenv("FLEXOR_EXECUTABLE", FLEXOR)
    yield
    gc.collect()  # Ends the loaders' workers.
    if _connection._start_own_queue.cache_info().currsize:
        _connection._start_own_queue()[-1].communicate(timeout=10)
        _connection._start_own_queue.cache_clear()


def test_the_queue_imports_no_framework():
    source = "import flexor, sys; list(flexor.Shards(3, 2)); assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", source], check=True)


def test_a_position_goes_through_json_and_resumes_with_the_shard_that_was_in_hand():
    whole = list(Shards(95, 10, epochs=2, shuffle=True, name="whole"))
    assert whole[:10] != sorted(whole[:10]) and [it[1:] for it in whole[:10]] != [it[1:] for it in whole[10:]]
    first, second = (Shards(95, 10, epochs=2, shuffle=True, name=name) for name in "ab")
    assert list(itertools.islice(first, 13)) == whole[:13]
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert list(second) == list(first) == whole[12:]
    assert second.progress() == (20, 0, True)


@pytest.mark.parametrize(("verb", "starts"), [("finish", [10, 20]), ("put_back", [0, 10, 20])])
def test_a_shard_that_a_loop_let_go_of_before_its_break_is_not_trained_on_twice(verb, starts):
    shards = Shards(30, 10)
    getattr(shards, verb)(next(iter(shards)))
    assert [shard.start for shard in shards] == starts


def test_a_waiting_worker_gets_what_another_thread_adds_or_a_lost_one_held():
    shards = Shards(4, 4, growing=True)
    seen = []
    assert shards.take() == Shard(0, 0, 4)
    (worker := threading.Thread(target=lambda: seen.extend(shards))).start()
    shards.grow(6, final=True)
    assert not shards.progress().is_over
    shards._own.connection.close()
    worker.join(60)
    assert sorted(seen) == [Shard(0, 0, 4), Shard(0, 4, 6)] and not worker.is_alive()


def test_a_trillion_records_have_a_small_position():
    shards = Shards(10**12, 1, shuffle=True)
    assert len({shard.start for shard in itertools.islice(shards, 2000)}) == 2000
    assert len(json.dumps(shards.state_dict())) < 400


def test_a_failure_that_the_script_reports_counts_as_an_attempt():
    shards = Shards(5, 5)
    for failure in ["line 3 is bad", None, "line 3 is bad", "line 3 is bad"]:
        shards.put_back(shards.take(), failure)
    with pytest.raises(PoisonedShardError, match=r"records 0 to 4 have failed 3 times.*line 3 is bad"):
        shards.take()


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_that_are_read_ahead_or_await_the_optimizer_finish_no_shard(workers):
    shards = Shards(40, 8)
    optimizer = torch.optim.SGD([torch.zeros(1)])
    seen = []
    finished = []
    batches = ShardedDataset(range(40), shards, 5, optimizer=optimizer, num_workers=workers)
    for number, batch in enumerate(batches):
        seen += batch.tolist()
        if number % 3 == 2:
            optimizer.step()
        finished.append(shards.progress().finished)
    assert seen == list(range(40)) and finished == [0, 0, 1, 1, 1, 3, 3, 3, 4, 4]
    optimizer.step()
    assert shards.progress() == (5, 0, True)


def test_going_back_twice_to_one_position_works_twice():
    shards = Shards(50, 10)
    position = shards.state_dict()
    for _ in range(2):
        shards.load_state_dict(position)
        assert [shard.start for shard in itertools.islice(shards, 3)] == [0, 10, 20]


def test_a_signals_handler_can_use_it_while_the_script_waits_for_a_shard():
    shards = Shards(0, 10, growing=True)
    before = signal.signal(signal.SIGUSR1, lambda *_: (shards.state_dict(), shards.grow(5, final=True)))
    threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
    assert list(shards) == [Shard(0, 0, 5)]
    signal.signal(signal.SIGUSR1, before)


def test_a_data_loader_that_would_read_ahead_is_refused_with_advice():
    loader = torch.utils.data.DataLoader(ShardedDataset(range(9), Shards(9, 3), 1), batch_size=None, num_workers=1)
    with pytest.raises(ShardError, match="give num_workers to"):
        list(loader)


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda: Shards(10, 0), ValueError, "shard_size must be from 1"),
        (lambda: Shards(1e6, 10), TypeError, "size must be a whole number"),
        (lambda: [Shards(10, 2), Shards(11, 2)], ShardError, "each queue a name"),
        (lambda: Shards(10, 2).grow(11), ShardError, "growing=True"),
        (lambda: Shards(10, 2).load_state_dict({"step": 3}), ShardError, "state_dict"),
        (lambda: [Shards(1, 1, name=str(it)) for it in range(65)], ShardError, "at most 64 queues"),
        (lambda: [take() for take in [Shards(9999, 1).take] * 1025], ShardError, "finish some first"),
    ],
)
def test_misuse_is_named(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse()


def test_under_torchrun_it_says_what_to_use(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ShardError, match="flexor run"):
        Shards(10, 2)


def test_a_caller_without_the_key_gets_nothing_and_harms_nothing():
    shards = Shards(10, 2)
    for hello, answer in [
        (b'{"version":1,"key":"","seat":null}\n', b"key is not"),
        (b"\xff\n", b"cannot read"),
        (b"x" * 9999, b""),
    ]:
        with (
            socket.create_connection(_connection._find_queue()[:2]) as caller,
            contextlib.suppress(ConnectionResetError),
        ):
            caller.sendall(hello)
            assert answer in caller.makefile("rb").read()
    assert len(list(shards)) == 5
