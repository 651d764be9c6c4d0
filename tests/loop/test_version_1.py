"""A Loop's checkpoint from the first release of the format."""

import shutil
from pathlib import Path

import pytest
from checkpoint.stored import steps_in
from torch.testing import assert_close

from .write_version_1 import INTERRUPTED_AT, STEPS, train

#: Written by two ranks: see `write_version_1.py`. It must never be written again.
VERSION_1 = Path(__file__).with_name("version-1")


@pytest.mark.usefixtures("keeper")
@pytest.mark.parametrize("is_the_jobs_path", [False, True], ids=["named path", "the job's path"])
def test_a_loop_of_version_1_resumes_on_one_rank_as_if_undisturbed(tmp_path, monkeypatch, restart, is_the_jobs_path):
    _, undisturbed, expected = train(tmp_path / "new")
    restart()
    path = shutil.copytree(VERSION_1, tmp_path / "old")
    if is_the_jobs_path:
        monkeypatch.setenv("FLEXOR_JOB_UID", "a job")
        monkeypatch.setenv("FLEXOR_CHECKPOINT_PATH", str(path))

    indices, model, state = train(None if is_the_jobs_path else path)

    assert indices == list(range(INTERRUPTED_AT, STEPS))
    assert_close(model.state_dict(), undisturbed.state_dict())
    assert state["scheduler"].state_dict() == expected["scheduler"].state_dict()
    assert state["sum_of_indices"] == sum(range(STEPS))
    assert steps_in(path)[-1] == STEPS
