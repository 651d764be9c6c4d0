"""The copy on a side stream, loads to a GPU, and checksums on one."""

import copy

import pytest
import torch
from flexor.checkpoint import checksums, pinning, writing
from torch import nn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def make(seed, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(4)), nn.BatchNorm1d(4096)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    return {"model": model, "optimizer": optimizer, "average": torch.zeros(1 << 24, device="cuda")}


def train(state):
    """Far shorter than the copy, which the optimizer would overtake if it did not wait."""
    state["average"] += 1
    state["model"](torch.randn(4, 4096, device="cuda")).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def tensors(state):
    return [state["model"].state_dict(), state["optimizer"].state_dict()["state"], state["average"]]


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}])
@pytest.mark.parametrize("max_memory", [None, 0])
def test_a_snapshot_is_of_one_step_though_training_goes_on_under_it(keeper, tmp_path, options, max_memory):
    store = keeper.open(tmp_path, max_memory=max_memory)
    state = make(0, **options)
    store.load(state)
    for step in range(3):
        train(state)
        expected = copy.deepcopy(tensors(state))
        store.save(step, state, persist=step == 2)
        train(state)
    store.wait()

    for _ in ("from memory", "from storage"):
        loaded = make(1, **options)
        assert keeper.open(tmp_path).load(loaded) == 2
        torch.testing.assert_close(tensors(loaded), expected, rtol=0, atol=0)
        keeper.lose_memory()


@pytest.mark.parametrize("spare_bytes", [0, 100 << 20, 1 << 40])
def test_the_script_may_change_any_tensor_as_soon_as_save_returns(keeper, tmp_path, monkeypatch, spare_bytes):
    monkeypatch.setattr(writing, "_spare_bytes", lambda device, cloned: spare_bytes)
    store = keeper.open(tmp_path)
    state = make(0)
    for step in range(3):
        train(state)
        expected = copy.deepcopy(tensors(state))
        store.save(step, state)
        for parameter in reversed(list(state["model"].parameters())):
            parameter.data.mul_(0.5)
            state["optimizer"].state[parameter]["exp_avg"].zero_()
    loaded = make(1)
    assert store.load(loaded) == 2
    torch.testing.assert_close(tensors(loaded), expected, rtol=0, atol=0)


def test_save_returns_before_the_parameters_are_copied(keeper, tmp_path):
    store = keeper.open(tmp_path)
    state = make(0, fused=True)
    train(state)
    trained = {"model": state["model"][:4], "optimizer": torch.optim.SGD(state["model"][:4].parameters())}
    for step in range(3):
        store.save(step, trained)
    store.flush()

    torch.cuda._sleep(2 * 10**9)
    store.save(3, trained)
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_tensors_of_any_layout_cross_the_edges_of_pinned_pieces_and_buffers(
    keeper, tmp_path, monkeypatch, overlap, mode
):
    monkeypatch.setattr(pinning, "PIECE_BYTES", 2 << 20)

    def tensors_of(fill, dtype):
        weights = [
            fill(3001, 1025, device="cuda"),
            fill(1025, 3001, device="cuda").T,
            fill(3, 1 << 22, device="cuda", dtype=torch.complex64).conj(),
            fill(5, 3, device="cuda")[2:3, 1],
            fill(0, 3, device="cuda"),
            fill(1500, 1025, device="cuda", dtype=dtype),
            *(fill(size, device="cuda", dtype=torch.bfloat16) for size in range(1, 99)),
        ]
        return {"weights": weights, "optimizer": torch.optim.SGD(weights)}

    store = keeper.open(tmp_path, overlap=overlap)
    saved = tensors_of(torch.randn, torch.float16)
    store.load(saved)
    store.save(1, saved)
    with mode():
        loaded = tensors_of(torch.zeros, torch.float32)
        assert store.load(loaded) == 1
    torch.testing.assert_close(loaded["weights"], saved["weights"], rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool])
def test_a_checksum_is_the_cpus_and_changes_with_one_bit(dtype):
    torch.manual_seed(0)
    on_cpu = [torch.randn(size).to(dtype) for size in (1, 300, 70_001, 70_001, 9_000_001)]
    on_gpu = [each.cuda() for each in on_cpu]
    expected = checksums.of_tensors(on_cpu)
    assert checksums.of_tensors(on_gpu) == expected
    for tensor in on_gpu:
        byte = tensor.view(torch.uint8)[tensor.nbytes // 2]
        byte ^= 1
        assert checksums.of_tensors(on_gpu) != expected
        byte ^= 1
