"""Backups that were copied to the wrong depth, and subfolders that only look like one."""

import shlex
import shutil

import flexor
import harness
import pytest

from .stored import file_of, loaded_step, persist


@pytest.fixture
def backup(keeper, tmp_path):
    """The whole folder of a run with steps 1 and 2."""
    folder = tmp_path / "elsewhere" / "gpt"
    persist(keeper.open(folder), 1, 2)
    assert keeper.finish() == 0
    keeper.lose_memory()
    return folder


def copy_checkpoints(backup, target):
    shutil.copytree(backup, target, ignore=shutil.ignore_patterns("journal"))


@pytest.mark.parametrize(("copy", "name"), [(copy_checkpoints, "my backup"), (shutil.copytree, "gpt")])
def test_a_backup_one_folder_too_deep_is_refused_with_a_command_that_cures_it(keeper, backup, tmp_path, copy, name):
    path = tmp_path / "gpt"
    copy(backup, path / name)
    (path / "logs").mkdir()
    with pytest.raises(flexor.CheckpointError, match="one folder too deep") as refusal:
        loaded_step(keeper.open(path))

    program, *arguments = shlex.split(str(refusal.value).split("`")[1])
    assert program == "flexor" and arguments[-1].endswith(file_of(backup, 2).parent.name)
    assert harness.flexor(*arguments).returncode == 0
    assert loaded_step(keeper.open(path)) == 2


@pytest.mark.parametrize(
    "copies",
    [
        {"first-try": shutil.copytree},
        {"run-2": copy_checkpoints},
        {"gpt": shutil.copytree, "llama": shutil.copytree},
    ],
    ids=["another-run", "a-later-run-of-the-script", "a-collection"],
)
def test_other_runs_below_an_empty_path_do_not_keep_a_run_from_starting(keeper, backup, tmp_path, copies):
    for name, copy in copies.items():
        copy(backup, tmp_path / "gpt" / name)
    assert loaded_step(keeper.open(tmp_path / "gpt")) is None
