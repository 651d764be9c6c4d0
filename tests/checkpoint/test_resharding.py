"""Any size and layout loads into any other."""

import json
from pathlib import Path

import pytest
import torch
from harness import flexor
from safetensors import safe_open
from safetensors.torch import load_file

from .stored import listed

SIZES = (3, 4, 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    for size in SIZES:
        result = flexor("run", f"--nproc-per-node={size}", Path(__file__).with_name("layouts.py"), folder)
        assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return [result for size in SIZES for result in json.loads((folder / f"{size}.json").read_text())]


def test_training_that_is_resumed_in_another_layout_ends_as_one_undisturbed_process(results):
    assert len(results) == 4 * 4 + 10 * 6 + 14 * 4
    assert [result for result in results if not result["error"] < 1e-9] == []


def test_groups_that_training_added_come_back_in_any_layout(folder):
    rows = [row for size in SIZES for row in json.loads((folder / f"regrouped {size}.json").read_text())]
    assert [step for step, _ in rows] == list(range(7)) and max(error for _, error in rows) < 1e-9


def test_each_rank_gets_its_own_value_back_and_a_new_rank_keeps_what_it_has(results):
    owns = next(it["owns"] for it in results if (it["from"], it["into"]) == ("ddp on 3", "fsdp on 4"))
    assert owns == ["0 of rank 0", "0 of rank 1", "0 of rank 2", "1 of rank 3"]


@pytest.mark.parametrize("name", ["plain on 4", "ddp on 3", "zero on 4", "hsdp on 4", "fsdp+tensor on 4"])
def test_what_ranks_share_and_what_is_tied_is_saved_once(folder, name):
    def sizes(name):
        parts = sorted((folder / name / listed(folder / name)[0]["folder"]).glob("*.safetensors"))
        return [sum(it.nbytes for key, it in load_file(part).items() if key != "@values") for part in parts]

    [alone] = sizes("plain on 1")
    shares = sizes(name)
    assert sum(shares) == alone < 3.1 * 1001 * 18 * 8
    assert name == "zero on 4" or max(shares) < 1.1 * min(shares)


@pytest.mark.parametrize("name", ["zero on 3", "fsdp on 3", "fsdp+tensor on 4"])
def test_export_puts_the_shards_together(folder, name, tmp_path):
    for source in ("plain on 1", name):
        result = flexor("checkpoint", "export", folder / source, tmp_path / source, "--key=")
        assert result.returncode == 0, result.stderr
    ours, plain = (load_file(tmp_path / source / "model.safetensors") for source in (name, "plain on 1"))
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-9)
    assert torch.equal(ours["model.head.weight"], ours["model.embedding.weight"]) and ours["table"].shape == (7, 5)
    assert safe_open(tmp_path / name / "model.safetensors", "pt").metadata() == {"format": "pt"}


def test_a_rank_reads_only_its_own_rows_from_storage(bucket, link, script):
    source = """
        import sys, flexor, torch
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        world = flexor.init()
        whole, store = torch.arange(12 << 20).view(4096, -1).int(), flexor.Checkpointer(sys.argv[1])
        if world.size == 1:
            store.save(1, {"x": whole}, persist=True)
        else:
            x = distribute_tensor(torch.zeros_like(whole), init_device_mesh("cpu", (world.size,)), [Shard(0)])
            assert store.load({"x": x}) == 1 and torch.equal(x.full_tensor(), whole)
    """
    for size in (1, 3):
        result = flexor("run", f"--nproc-per-node={size}", script(source), bucket)
        assert result.returncode == 0, result.stderr
    assert 48 << 20 < link.bytes_read < 72 << 20, "three whole copies would be 144 MiB"
