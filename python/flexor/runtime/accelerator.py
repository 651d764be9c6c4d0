"""Chooses the device that this worker trains on, and the backend for its collectives."""

import importlib
import importlib.util
import json
import os
import warnings

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

_ADVICE = {
    "nccl": "a CUDA or ROCm build of PyTorch for Linux",
    "xccl": "an XPU build of PyTorch that was made with USE_XCCL=ON",
    "hccl": "torch_npu and the CANN toolkit",
}


def choose(local_rank: int) -> tuple[torch.device, str]:
    """Make this worker's device the current one, and return it with its own backend."""
    kind = os.environ.get("FLEXOR_DEVICE")
    # On one machine, a manifest for GPUs may be tried without any.
    if kind is None or (kind == "cuda" and os.environ.get("FLEXOR_JOB_UID", "").startswith("local")):
        found = torch.accelerator.current_accelerator(check_available=True)
        kind = found.type if found and found.type in ("cuda", "xpu") else "cpu"
        backend = dist.Backend.default_device_backend_map[kind]
    else:
        backend = os.environ.get("FLEXOR_BACKEND", "gloo")
        _check(kind, backend)
    if kind == "cpu":
        return torch.device(kind), "gloo"
    devices = torch.get_device_module(kind)
    device = torch.device(kind, local_rank % devices.device_count())
    devices.set_device(device)
    return device, f"cpu:gloo,{kind}:{backend}"


def across_vendors(device: torch.device, store: Store, size: int) -> str:
    """The best backend that all ranks have. Ranks that chose differently would wait for each other for ever."""
    has_flagcx = device.type != "cpu" and importlib.util.find_spec("flagcx") is not None
    offer = json.dumps([device.type, os.environ.get("FLEXOR_VENDOR"), has_flagcx])
    store.append("offers", offer + "\n")  # type: ignore[attr-defined]
    if store.add("heard", 1) == size:
        store.set("distinct", "\n".join(set(store.get("offers").decode().splitlines())))
    kinds, vendors, have_flagcx = map(set, zip(*map(json.loads, store.get("distinct").splitlines()), strict=True))
    if device.type == "cpu":
        return "gloo"
    # A pool may get the same vendor's devices through a resource that the table does not know.
    if len(kinds) == 1 and len(vendors - {None}) <= 1:
        return f"cpu:gloo,{device.type}:{dist.Backend.default_device_backend_map[device.type]}"
    if all(have_flagcx):
        importlib.import_module("flagcx")
        return f"cpu:gloo,{device.type}:flagcx"
    warnings.warn(
        "the pools' devices share no backend but gloo, which is slow, and carries only cpu and cuda tensors: "
        "install FlagCX in every pool's image",
        stacklevel=5,
    )
    return "gloo"


def _check(kind: str, backend: str) -> None:
    asks = f"this pod asks for {kind} devices"
    if module := os.environ.get("FLEXOR_DEVICE_MODULE"):
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise RuntimeError(f"{asks}, which PyTorch knows only through {module}: install it in the image") from error
    if not dist.is_backend_available(backend):
        advice = _ADVICE.get(backend, "the vendor's build of PyTorch, or name its `module` in spec.accelerators")
        raise RuntimeError(f"{asks}, and PyTorch {torch.__version__} has no {backend} backend: install {advice}")
    if not (hasattr(torch, kind) and getattr(torch, kind).is_available()):
        raise RuntimeError(
            f"{asks}, and PyTorch {torch.__version__} finds none: install its {kind} build in the image, "
            "and check the node's driver and device plugin"
        )
