"""`flexor checkpoint`, and the checkpoint that version 1 of the format wrote."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from harness import flexor
from safetensors.torch import load_file
from torch import nn

from .stored import file_of, persist

#: Written by two ranks under FSDP2: see `write_version_1.py`. It must never be written again.
VERSION_1 = Path(__file__).with_name("version-1")


def test_a_checkpoint_of_version_1_opens_whole(keeper, tmp_path):
    path = shutil.copytree(VERSION_1, tmp_path / "old")
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.1)
    state = {"model": model, "optimizer": optimizer, "half": torch.zeros(2, dtype=torch.bfloat16), "notes": None}
    store = keeper.open(path)

    assert store.load(state) == 42 and flexor("checkpoint", "verify", path).returncode == 0
    assert torch.equal(model[1].weight, torch.arange(15.0).view(5, 3) - 0.5)
    assert torch.equal(optimizer.state[model[0].weight]["momentum_buffer"], torch.ones(5, 3))
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]) == (0.5, 0.9)
    assert state["half"].tolist() == [1.5, -2] and state["notes"] == {"best": (7, float("inf")), 1: b"\0"}

    assert flexor("checkpoint", "export", path, tmp_path / "out").returncode == 0
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), dict(model.state_dict()))
    persist(store, 43)


def test_list_shows_each_checkpoint():
    lines = flexor("checkpoint", "list", VERSION_1).stdout.splitlines()
    assert lines[0].split() == ["STEP", "RANKS", "MiB", "WRITTEN", "FOLDER"]
    assert re.fullmatch(r" +42 +2 +0\.0 +\d{4}-\S+Z +step-00000042-\w+", lines[1])


def test_every_verb_finds_the_checkpoints_in_a_trainers_output_dir(tmp_path):
    output_dir = tmp_path / "trainer"
    stored = shutil.copytree(VERSION_1, output_dir / "_flexor")
    (output_dir / "checkpoint-500").mkdir()

    listed = flexor("checkpoint", "list", output_dir)
    assert listed.stdout == flexor("checkpoint", "list", VERSION_1).stdout and str(stored) in listed.stderr
    assert "step 42: sound" in flexor("checkpoint", "verify", output_dir).stdout
    assert flexor("checkpoint", "export", output_dir, tmp_path / "out").returncode == 0
    for verb, is_pinned in (("pin", True), ("unpin", False)):
        assert flexor("checkpoint", verb, output_dir, "--step=42").returncode == 0
        assert ("pinned" in flexor("checkpoint", "list", stored).stdout) == is_pinned
    assert str(stored) in flexor("strategy", "show", "--checkpoint", output_dir).stderr


def test_an_import_into_a_trainers_output_dir_goes_where_the_trainer_looks(tmp_path):
    (tmp_path / "_flexor").mkdir()
    assert flexor("checkpoint", "import", tmp_path, file_of(VERSION_1, 42).parent).returncode == 0
    assert [it.name for it in tmp_path.iterdir()] == ["_flexor"] and file_of(tmp_path / "_flexor", 42).exists()


def test_a_paths_own_checkpoints_win_over_a_trainers_folder_in_it(tmp_path):
    path = shutil.copytree(VERSION_1, tmp_path / "own")
    (path / "_flexor").mkdir()
    assert "step-00000042" in flexor("checkpoint", "list", path).stdout


def test_the_folders_of_a_scripts_later_runs_are_named(tmp_path):
    for folder in ("_flexor", "_flexor/run-10", "_flexor/run-2"):
        shutil.copytree(VERSION_1, tmp_path / folder)
    assert f"{tmp_path}/_flexor/run-2, {tmp_path}/_flexor/run-10" in flexor("checkpoint", "list", tmp_path).stderr


def test_a_large_export_is_cut_into_files_with_an_index(keeper, tmp_path):
    model = nn.Sequential(*(nn.Linear(400, 400, bias=False) for _ in range(3)))
    store = keeper.open(tmp_path / "saved")
    store.save(1, {"model": model}, persist=True)
    store.wait()
    assert flexor("checkpoint", "export", tmp_path / "saved", tmp_path, "--shard-mib=1").returncode == 0

    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(files.values())) == 3
    torch.testing.assert_close({it: load_file(tmp_path / files[it])[it] for it in files}, dict(model.state_dict()))
    again = flexor("checkpoint", "export", tmp_path / "saved", tmp_path)
    assert again.returncode == 1 and "exists: remove it" in again.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["list", "absent"], "absent is not a folder"),
        (["verify", "."], "has no checkpoints"),
        (["verify", VERSION_1, "--step=1"], "has no step 1: choose among 42"),
        (["export", VERSION_1, "out", "--key=ema"], "no tensors under `ema`. It has: half, model, optimizer"),
    ],
)
def test_a_mistake_is_named_with_its_cure(tmp_path, arguments, message):
    result = flexor("checkpoint", *arguments, cwd=tmp_path)
    assert result.returncode == 1 and message in result.stderr and not list(tmp_path.iterdir())


def test_the_folder_of_one_checkpoint_is_not_taken_for_an_empty_path():
    result = flexor("checkpoint", "list", file_of(VERSION_1, 42).parent)
    assert result.returncode == 1 and "Give the folder above it, and the step 42" in result.stderr
