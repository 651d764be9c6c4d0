"""Two runs on one path, and checkpoints that a user pins or brings in."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from flexor import CheckpointError
from harness import flexor, wait_for

from .stored import file_of, listed, loaded_step, persist, state_at, steps_in


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and "run-" not in file.name}


def test_a_live_runs_path_can_be_read_but_not_taken(keeper, rival, tmp_path):
    running = keeper.open(tmp_path)
    persist(running, 1)
    assert loaded_step(rival.open(tmp_path)) == 1
    with pytest.raises(CheckpointError, match=r"is in use by another job.* Give each job its own checkpoint path"):
        rival.open(tmp_path, will_save=True)
    persist(running, 2)
    assert rival.finish() == keeper.finish() == 0
    assert steps_in(tmp_path) == [1, 2] and len({entry["run"] for entry in listed(tmp_path)}) == 1


def test_a_refusal_that_storage_has_delayed_stops_a_later_save(keeper, rival, bucket, link):
    running = keeper.open(bucket)
    persist(running, 1)
    late = rival.open(bucket)
    link.hold()
    late.save(70, state_at(70))
    link.release()
    wait_for(lambda: "is in use by another job" in rival.log, "the refusal")
    with pytest.raises(CheckpointError, match="is in use by another job"):
        late.save(71, state_at(71))

    persist(keeper.open(bucket), 2)
    assert rival.log.count("waiting to see") == 1, "a run that was refused has asked again"
    assert loaded_step(rival.open(bucket)) == 70, "and not the other job's later snapshot"


def test_a_run_that_loads_and_then_refuses_to_go_on_changes_nothing(keeper, rival, tmp_path):
    persist(keeper.open(tmp_path), 1)
    assert keeper.finish() == 0
    before = files_in(tmp_path)
    assert loaded_step(rival.open(tmp_path, will_save=True)) == 1 and rival.finish() == 0
    assert files_in(tmp_path) == before and not list(tmp_path.glob("journal/run-*"))


def test_a_new_run_waits_for_the_last_checkpoint_of_one_that_is_ending(keeper, rival, tmp_path):
    store = keeper.open(tmp_path)
    persist(store, 1)
    store.save(2, state_at(2))
    store.flush()
    # Files of the names that its next folder may have, so that its write fails while its heartbeats go on.
    stamp = listed(tmp_path)[0]["stamp"]
    obstacles = [tmp_path / f"step-00000002-{stamp + later:013x}" for later in range(1, 4)]
    for obstacle in obstacles:
        obstacle.touch()
    with ThreadPoolExecutor() as pool:
        code = pool.submit(keeper.finish)
        wait_for(lambda: "snapshots are not reaching storage" in keeper.log, "the last persist")
        step = pool.submit(loaded_step, rival.open(tmp_path))
        wait_for(lambda: step.done() or "waiting for an earlier run" in rival.log, "the new run's load")
        for obstacle in obstacles:
            obstacle.unlink()
    assert (code.result(), step.result()) == (0, 2)


def test_a_run_that_loaded_before_anothers_last_checkpoint_does_not_bury_it(keeper, rival, tmp_path):
    running = keeper.open(tmp_path)
    persist(running, 1)
    early = rival.open(tmp_path)
    assert loaded_step(early) == 1
    persist(running, 50)
    assert keeper.finish() == 0
    with pytest.raises(CheckpointError, match="has stored a later checkpoint"):
        early.save(2, state_at(2))
    store = rival.open(tmp_path)
    assert loaded_step(store) == 50
    persist(store, 51)


def test_a_run_that_lost_its_path_while_it_was_silent_neither_loads_nor_harms_the_new_owners(keeper, rival, tmp_path):
    earlier = keeper.open(tmp_path, keep=1)
    persist(earlier, 1)
    earlier.save(2, state_at(2))
    earlier.flush()
    keeper.process.send_signal(signal.SIGSTOP)
    [heartbeat] = tmp_path.glob("journal/run-*.json")
    heartbeat.write_text(json.dumps({**json.loads(heartbeat.read_text()), "time": "2026-01-01T00:00:00Z"}))
    persist(rival.open(tmp_path), 100)
    keeper.process.send_signal(signal.SIGCONT)

    restarted = keeper.open(tmp_path, keep=1)
    assert loaded_step(restarted) == 2
    with pytest.raises(CheckpointError, match="another run has taken over"):
        persist(restarted, 3)
    assert steps_in(tmp_path) == [1, 100]


def test_a_pinned_checkpoint_outlives_its_turn_until_it_is_unpinned(keeper, path):
    store = keeper.open(path, keep=1)
    persist(store, 1)
    assert flexor("checkpoint", "pin", path).stdout.startswith("step 1 in")
    persist(store, 2, 3)
    assert steps_in(path) == [1, 3] and flexor("checkpoint", "list", path).stdout.count("pinned") == 1
    assert flexor("checkpoint", "unpin", path, "--step=1").returncode == 0
    persist(store, 4)
    assert steps_in(path) == [4]


def test_a_folder_that_is_copied_back_is_never_deleted_and_loads(keeper, tmp_path):
    saved = tmp_path / "saved"
    store = keeper.open(saved, keep=1)
    persist(store, 1)
    folder = file_of(saved, 1).parent
    shutil.copytree(folder, tmp_path / "backup")
    persist(store, 2)
    shutil.copytree(tmp_path / "backup", folder)
    persist(store, 3, 4)
    assert steps_in(saved) == [1, 4] and loaded_step(store, step=1) == 1

    keeper.lose_memory()
    store = keeper.open(saved, keep=1)
    assert loaded_step(store) == 4
    persist(store, 5, 6)
    assert steps_in(saved) == [1, 6] and flexor("checkpoint", "verify", saved).returncode == 0


def test_an_import_is_checked_and_a_running_job_loads_it_only_when_asked(keeper, rival, path, tmp_path):
    store = keeper.open(path, keep=1)
    persist(store, 1)
    persist(rival.open(tmp_path / "other"), 70, 80, mib=3)
    damaged = file_of(tmp_path / "other", 70)
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"!")
    refusal = flexor("checkpoint", "import", path, damaged.parent)
    assert refusal.returncode == 1 and "fails its checksum" in refusal.stderr
    assert flexor("checkpoint", "import", path, file_of(tmp_path / "other", 80).parent).returncode == 0

    assert loaded_step(store) == 1
    persist(store, 2)
    assert sorted(steps_in(path)) == [2, 80]
    assert loaded_step(store) == 2 and loaded_step(store, 3, step=80) == 80


def test_an_import_mends_a_checkpoint_that_is_damaged_and_leaves_a_sound_one_alone(keeper, tmp_path):
    saved = tmp_path / "saved"
    persist(keeper.open(saved), 3)
    keeper.lose_memory()
    folder = file_of(saved, 3).parent
    backup = shutil.copytree(folder, tmp_path / folder.name)
    assert "already" in flexor("checkpoint", "import", saved, backup).stderr
    (folder / "manifest.json").unlink()
    assert flexor("checkpoint", "import", saved, backup).returncode == 0
    assert loaded_step(keeper.open(saved)) == 3


def test_a_step_that_was_changed_in_the_journal_is_damage(keeper, tmp_path):
    persist(keeper.open(tmp_path), 3)
    keeper.lose_memory()
    last = max(tmp_path.glob("journal/0*.json"))
    last.write_text(last.read_text().replace('"step":3', '"step":7'))
    assert flexor("checkpoint", "verify", tmp_path).returncode == 1
    assert loaded_step(keeper.open(tmp_path)) == 3 and "contradicts the name of step-00000003" in keeper.log
