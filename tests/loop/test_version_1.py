"""A Loop's checkpoint from the first release of the format."""

import shutil
from pathlib import Path

import flexor
import pytest
import torch
from checkpoint.stored import steps_in
from flexor.checkpoint import values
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


@pytest.mark.usefixtures("keeper")
def test_a_run_keeps_the_label_by_which_a_restart_finds_it(tmp_path):
    """It is a digest of reprs, so renaming a class or a field can change it."""
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-8, weight_decay=0.01)
    samples = torch.arange(30.0).view(10, 3)
    for step in flexor.Loop(model, optimizer, samples, global_batch=4, micro_batch=2, steps=1, checkpoint=tmp_path):
        step.run(lambda model, batch: model(batch).square().mean())
        optimizer.step()
    record = values.decode(flexor.Checkpointer(tmp_path).peek().contents.values["loop"])
    assert record["label"] == 337497247162387264
