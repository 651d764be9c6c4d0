"""One worker, and storage that is sound, slow, full or damaged."""

import json
import math
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from flexor import Checkpointer, CheckpointError
from harness import flexor, wait_for
from harness.clusters import unavailable

from .stored import break_folder, file_of, listed, loaded_step, persist, state_at, steps_in


def test_storage_keeps_the_last_checkpoints_and_any_of_them_loads(keeper, path):
    persist(keeper.open(path, keep=2), 10, 20, 30, mib=20)
    keeper.lose_memory()
    assert steps_in(path) == [20, 30] and flexor("checkpoint", "verify", path).returncode == 0
    store = keeper.open(path)
    assert (loaded_step(store, 20), loaded_step(store, 20, step=20)) == (30, 20)
    with pytest.raises(CheckpointError, match=r"no checkpoint of step 10. Choose among those that it has: 20, 30"):
        loaded_step(store, 20, step=10)


def test_a_snapshot_goes_to_storage_unasked_at_the_interval_and_at_the_end(keeper, tmp_path):
    keeper.open(tmp_path, persist_every=0.2).save(1, state_at(1))
    wait_for(lambda: steps_in(tmp_path) == [1], "the periodic persist")
    keeper.open(tmp_path).save(2, state_at(2))
    assert steps_in(tmp_path) == [1]
    assert keeper.finish() == 0 and steps_in(tmp_path) == [1, 2]


def test_memory_does_not_grow_with_the_number_of_saves(keeper, tmp_path):
    store = keeper.open(tmp_path)
    state = state_at(0, 4)
    for step in range(30):
        store.save(step, state)
    assert keeper.slots() == 2


def test_memory_does_not_grow_with_the_number_of_paths(keeper, tmp_path):
    for step in range(8):
        persist(keeper.open(tmp_path / str(step)), step, mib=4)
    assert keeper.slots() <= 3 and loaded_step(keeper.open(tmp_path / "0"), 4) == 0


def test_two_checkpointers_on_one_path_see_each_others_snapshots(keeper, tmp_path):
    first = keeper.open(tmp_path, timeout=60)
    second = Checkpointer(tmp_path, timeout=60)
    for step, (saver, loader) in enumerate([(first, second), (second, first), (first, second)]):
        persist(saver, step)
        assert loaded_step(loader) == step
    first.close()
    assert loaded_step(second) == 2
    second.close()


def test_a_state_too_large_for_memory_goes_straight_to_storage_and_says_so(keeper, path):
    store = keeper.open(path, max_memory=10 << 20)
    persist(store, 1)
    store.save(2, state_at(2, 24))
    store.wait()
    assert "does not fit in memory" in keeper.log and "Raise the pod's memory limit" in keeper.log
    keeper.lose_memory()
    assert steps_in(path) == [1, 2] and loaded_step(keeper.open(path), 24) == 2


def test_saves_outrun_slow_storage_and_each_checkpoint_is_of_one_step(keeper, bucket, link):
    store = keeper.open(bucket, keep=100)
    state = state_at(0, 2)
    persist(store, 0, mib=2)
    link.hold(allowance=1 << 20)
    for step in range(1, 21):
        state["weights"].data.fill_(step)
        store.save(step, {**state, "step": step}, persist=True)
        assert link.stalled.wait(60), "training goes on while the first part is half written"
    link.release()
    store.wait()

    keeper.lose_memory()
    steps = steps_in(bucket)
    store = keeper.open(bucket)
    assert steps[:2] == [0, 1] and steps[-1] == 20 and len(steps) < 10
    assert [loaded_step(store, 2, step=step) for step in steps] == steps


def test_a_kill_during_a_write_leaves_the_last_whole_checkpoint(keeper, bucket, link):
    store = keeper.open(bucket, keep=1)
    persist(store, 1, mib=20)
    link.hold(allowance=12 << 20)
    store.save(2, state_at(2, 20), persist=True)
    assert link.stalled.wait(60)
    keeper.lose_memory()
    link.release()

    store = keeper.open(bucket, keep=1)
    assert loaded_step(store, 20) == 1
    persist(store, 2, mib=20)
    assert steps_in(bucket) == [2] and flexor("checkpoint", "verify", bucket).returncode == 0


def test_a_full_disk_stops_no_save_and_harms_no_checkpoint(keeper, tmp_path):
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=12m none "$0" && exec "$@"']
    if subprocess.run([*mount, tmp_path, "true"], capture_output=True).returncode:
        unavailable("a small disk needs the right to make a user namespace")
    keeper.lose_memory(*mount, tmp_path)
    store = keeper.open(tmp_path, keep=1)
    persist(store, 1, mib=4)
    filler = tmp_path.joinpath(f"/proc/{keeper.process.pid}/root", *tmp_path.parts[1:], "filler")
    filler.write_bytes(bytes(6 << 20))

    for step in (2, 3):
        store.save(step, state_at(step, 4), persist=True)
    with pytest.raises(CheckpointError, match=r"No space left on device.* not full"):
        store.wait(timeout=1)
    assert "snapshots are not reaching storage" in keeper.log
    assert loaded_step(store, 4) == 3 and loaded_step(store, 4, step=1) == 1

    filler.unlink()
    store.wait()
    assert keeper.log.count("is stored") == 3, "both were tried until there was room"


def test_storage_that_cannot_be_read_is_not_taken_for_empty(keeper, bucket, monkeypatch):
    persist(keeper.open(bucket), 1)
    keeper.lose_memory()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(CheckpointError, match=r"cannot list .*403"):
        loaded_step(keeper.open(bucket))


def test_a_restarted_worker_resumes_from_memory_while_storage_is_silent(keeper, bucket, link):
    store = keeper.open(bucket)
    persist(store, 1)
    link.hold()
    store.save(2, state_at(2))
    store = keeper.open(bucket)
    assert loaded_step(store) == 2 and link.stalled.is_set()


def flip_a_bit(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "a bit of a tensor": lambda part: flip_a_bit(part, 3 << 19),
    "a bit of the header": lambda part: flip_a_bit(part, 5),
    "a part cut short": lambda part: os.truncate(part, 1000),
    "no part": lambda part: part.unlink(),
    "an empty manifest": lambda part: part.with_name("manifest.json").write_text(""),
    "no manifest": lambda part: part.with_name("manifest.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_gives_way_loudly_and_with_none_left_loading_fails(keeper, tmp_path, caplog, damage):
    persist(keeper.open(tmp_path), 1, 2, mib=3)
    keeper.lose_memory()
    damage(file_of(tmp_path, 2))
    verdict = flexor("checkpoint", "verify", tmp_path)
    assert verdict.returncode == 1 and verdict.stdout.startswith("step 1: sound\nstep 2: step-00000002-")
    assert loaded_step(keeper.open(tmp_path), 3) == 1 and "skipping the checkpoint of step 2" in caplog.text

    damage(file_of(tmp_path, 1))
    with pytest.raises(CheckpointError, match=r"every checkpoint in .* is damaged"):
        loaded_step(keeper.open(tmp_path), 3)


def test_a_checkpoint_of_a_later_release_is_neither_skipped_nor_misread(keeper, tmp_path):
    persist(keeper.open(tmp_path), 1, 2)
    keeper.lose_memory()
    file_of(tmp_path, 2, "manifest.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(CheckpointError, match=r"format version 2.* upgrade Flexor"):
        loaded_step(keeper.open(tmp_path))


@pytest.mark.parametrize("poison", [math.nan, -math.inf])
@pytest.mark.parametrize("max_memory", [None, 0])
def test_a_state_that_is_not_finite_displaces_nothing(keeper, tmp_path, max_memory, poison):
    store = keeper.open(tmp_path, keep=1, max_memory=max_memory)
    persist(store, 1)
    store.save(2, state_at(2))
    for step in range(3, 6):
        poisoned = state_at(step)
        poisoned["weights"].data[-1, -1] = poison
        store.save(step, poisoned, persist=True)
    with pytest.raises(CheckpointError, match="weights is not finite"):
        store.wait()
    assert loaded_step(store) == 2
    assert keeper.finish() == 0 and steps_in(tmp_path) == [2]


@pytest.mark.parametrize("max_memory", [None, 0])
def test_s8_a_script_whose_state_stays_nan_fails_soon_and_one_that_recovers_goes_on(keeper, tmp_path, max_memory):
    store = keeper.open(tmp_path, max_memory=max_memory)
    for step in range(1, 9):
        store.save(step, state_at(step if step in (1, 4, 5) else math.nan))
    with pytest.raises(CheckpointError, match=r"last 3 snapshots .* since step 6 .*weights is not finite"):
        store.save(9, state_at(math.nan))
    with pytest.raises(CheckpointError, match="weights is not finite"):
        store.wait()
    persist(store, 10)
    assert loaded_step(store) == 10


def test_a_modules_state_dict_is_checked_for_nan_and_may_hold_a_mask(keeper, tmp_path):
    store = keeper.open(tmp_path)
    model = torch.nn.Linear(2, 2)
    model.register_buffer("mask", torch.tensor(-math.inf))
    store.save(1, {"model": model.state_dict()})
    model.bias.data[0] = math.nan
    store.save(2, {"model": model.state_dict()})
    assert store.load({"model": model}) == 1 and keeper.finish() == 0


def test_a_run_of_which_no_snapshot_was_kept_is_an_error_at_the_end(keeper, tmp_path):
    keeper.open(tmp_path).save(1, state_at(math.nan))
    assert keeper.finish() == 1 and "the last snapshot is lost" in keeper.log


def test_a_last_save_that_was_skipped_is_an_error_at_the_end(keeper, bucket, link):
    store = keeper.open(bucket, max_memory=5 << 20, will_save=True)
    link.hold()
    for step in range(4):
        store.save(step, state_at(step, 2), persist=step == 0)
    link.release()
    assert keeper.finish() == 1 and "lost: the snapshot is not whole: no memory is free" in keeper.log


def test_only_the_run_that_was_told_of_a_failed_persist_may_end_well(keeper, tmp_path):
    store = keeper.open(tmp_path / "saved", timeout=3)
    (tmp_path / "saved").touch()
    store.save(1, state_at(1), persist=True)
    with pytest.raises(CheckpointError, match="Not a directory"):
        store.wait(timeout=0)
    assert loaded_step(keeper.open(tmp_path / "saved", timeout=3)) == 1
    assert keeper.finish() == 1 and "the last snapshot is lost" in keeper.log


def test_the_last_snapshot_waits_for_storage_that_fails(keeper, tmp_path):
    saved = tmp_path / "saved"
    store = keeper.open(saved)
    saved.touch()
    store.save(1, state_at(1))
    with ThreadPoolExecutor() as pool:
        code = pool.submit(keeper.finish)
        wait_for(lambda: "snapshots are not reaching storage" in keeper.log, "the failure")
        with pytest.raises(TimeoutError):
            code.result(timeout=12)
        saved.unlink()
    assert code.result() == 0 and steps_in(saved) == [1]


def test_a_part_that_fits_in_no_memory_is_sent_again_until_storage_takes_it(keeper, tmp_path):
    saved = tmp_path / "saved"
    store = keeper.open(saved, max_memory=0, will_save=True)
    break_folder(saved)
    with ThreadPoolExecutor() as pool:
        last = pool.submit(persist, store, 1)
        wait_for(lambda: "snapshots are not reaching storage" in keeper.log, "the failure")
        saved.unlink()
    assert last.result() is None and steps_in(saved) == [1]


def test_storage_that_hangs_is_named_and_gets_the_snapshot_when_it_is_back(keeper, bucket, link):
    store = keeper.open(bucket, persist_every=0.2)
    persist(store, 1)
    link.hold()
    store.save(2, state_at(2))
    wait_for(lambda: "snapshots are not reaching storage: a write to s3" in keeper.log, "a word of the hang")
    link.release()
    wait_for(lambda: steps_in(bucket) == [1, 2], "the checkpoint")


def test_a_path_with_no_storage_keeps_snapshots_in_memory(keeper):
    persist(keeper.open("memory://loop"), 1, 2)
    assert loaded_step(keeper.open("memory://loop")) == 2 and loaded_step(keeper.open("memory://other")) is None
    assert keeper.finish() == 0 and "stored" not in keeper.log


def test_a_nan_outside_the_trained_state_is_saved(keeper, tmp_path):
    store = keeper.open(tmp_path)
    store.save(1, {"best": math.nan, "metrics": torch.tensor([math.nan])})
    assert store.load({}) == 1


def test_a_rerun_of_flexor_local_obeys_resume_from_again_only_under_another_name(keeper, tmp_path, monkeypatch):
    persist(keeper.open(tmp_path), 20, 30)
    for run, (job, expected) in enumerate([("train", 20), ("train", 21), ("again", 20)]):
        keeper.lose_memory()
        variables = {"CHECKPOINT_PATH": tmp_path, "RESUME_FROM": 20, "JOB_UID": f"local-{run}", "JOB_NAME": job}
        for name, value in variables.items():
            monkeypatch.setenv(f"FLEXOR_{name}", str(value))
        store = keeper.open(None)
        assert loaded_step(store) == expected
        if run == 0:
            persist(store, 21)


def test_resume_from_goes_back_once(keeper, tmp_path, monkeypatch):
    persist(keeper.open(tmp_path), 10, 20, 30)
    keeper.lose_memory()
    for name, value in {"CHECKPOINT_PATH": tmp_path, "RESUME_FROM": 20, "JOB_UID": "one"}.items():
        monkeypatch.setenv(f"FLEXOR_{name}", str(value))
    store = keeper.open(None)
    assert loaded_step(store) == 20
    persist(store, 21)

    keeper.lose_memory()
    assert loaded_step(keeper.open(None)) == 21
    monkeypatch.delenv("FLEXOR_RESUME_FROM")
    assert loaded_step(keeper.open(None)) == 21, "and not the abandoned step 30"
    assert [entry["step"] for entry in listed(tmp_path)] == [20, 30, 21]
