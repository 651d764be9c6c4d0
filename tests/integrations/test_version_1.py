"""A Trainer's checkpoint from the first release of the format."""

import shutil
from pathlib import Path

import pytest
from checkpoint.stored import steps_in
from torch.testing import assert_close

from .trainers import outcome
from .write_version_1 import INTERRUPTED_AT, STOPS_AT, train

#: Written by two ranks: see `write_version_1.py`. It must never be written again.
VERSION_1 = Path(__file__).with_name("version-1")


@pytest.mark.usefixtures("keeper")
@pytest.mark.parametrize("is_the_jobs_path", [False, True], ids=["named path", "the job's path"])
def test_a_trainer_of_version_1_resumes_on_one_rank_as_if_undisturbed(tmp_path, monkeypatch, restart, is_the_jobs_path):
    undisturbed = train(tmp_path / "new", tmp_path / "first", lambda index: None, global_batch=4)
    restart()
    path = shutil.copytree(VERSION_1, tmp_path / "old")
    if is_the_jobs_path:
        monkeypatch.setenv("FLEXOR_JOB_UID", "a job")
        monkeypatch.setenv("FLEXOR_CHECKPOINT_PATH", str(path))

    # The global batch, and the early stop's count, can only come from the checkpoint.
    indices = []
    resumed = train(None if is_the_jobs_path else path, tmp_path / "second", indices.append)

    assert indices == list(range(INTERRUPTED_AT, STOPS_AT))
    assert_close(outcome(resumed), outcome(undisturbed), rtol=1e-4, atol=1e-5)
    assert steps_in(path)[-1] == STOPS_AT
