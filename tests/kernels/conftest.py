"""Every test runs on the CPU and, where there is a GPU, on each of its paths."""

import dataclasses

import pytest
import torch
from flexor import kernels
from flexor.kernels import _library, _paths

pytest.register_assert_rewrite(f"{__package__}.attention_checks")

CAPABILITY = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)


def pytest_configure(config):
    config.addinivalue_line("markers", "large: takes many GB of GPU memory, so two cannot run at once")
    config.addinivalue_line("markers", "graph: captures a CUDA graph, which needs PyTorch's caching allocator")


@dataclasses.dataclass
class Target:
    device: str
    path: str

    def randn(self, *shape, dtype=torch.bfloat16, scale=1.0):
        return torch.randn(shape, device=self.device).mul_(scale).to(dtype)

    def assert_ran(self, *ops, best="cuda"):
        """No op fell back to a plainer path than the one under test."""
        for op in ops:
            assert kernels.last_path(op).name == (best if self.path == "hopper" else self.path), kernels.last_path(op)


def use_target(name, monkeypatch):
    if name != "cpu" and CAPABILITY < (8, 0):
        pytest.skip("needs an NVIDIA GPU")
    if name == "hopper" and CAPABILITY != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if name == "ampere":  # the code that an A100 gets, on whatever card this is
        stream_of = _library.stream_of
        monkeypatch.setattr(_library, "stream_of", lambda tensor: (*stream_of(tensor)[:2], 80))
    path = {"cpu": "torch", "ampere": "cuda"}.get(name, name)
    with kernels.limit_path("hopper" if name == "cpu" else path):
        yield Target("cpu" if name == "cpu" else "cuda", path)


@pytest.fixture(params=["cpu", "torch", "ampere", "cuda", "hopper"])
def target(request, monkeypatch):
    yield from use_target(request.param, monkeypatch)


@pytest.fixture(params=["cuda", "hopper"])
def gpu(request, monkeypatch):
    yield from use_target(request.param, monkeypatch)


@pytest.fixture
def hopper(monkeypatch):
    yield from use_target("hopper", monkeypatch)


@pytest.fixture
def any_size(monkeypatch):
    """Small batches reach our attention kernel too."""
    for floor in ("_DENSE_ROWS", "_DENSE_KEYS", "_FOLDING_PAYS"):
        monkeypatch.setattr(kernels._attention, floor, 0)


@pytest.fixture(autouse=True)
def no_earlier_paths():
    """So that ``last_path`` cannot answer for an op that only an earlier test ran."""
    _paths._last.clear()


@pytest.fixture(autouse=True)
def poisoned_memory():
    """In this mode ``torch.empty`` fills with NaN or the largest integer, so an element left unwritten shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(1).isnan()
    yield
    torch.use_deterministic_algorithms(False)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
