"""Trains a tiny model under a strategy. Once, the last rank dies or dozes between a forward and a backward pass."""

import json
import os
import runpy
import signal
import sys
import time
import types
from pathlib import Path

import flexor
import torch
from torch.distributed.tensor import DTensor

# By its path, since the name of its package is also that of Hugging Face's.
models = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "accelerate" / "models.py")))

STEPS = 6
FAULT_STEP = 3

GPT_OSS = {"alpha": 1.702, "limit": 0.5, "up_offset": 1.0, "interleaved": True, "transposed": True}
#: Options for models of `kernels.MoE`. The last two are for 16 bits, where rounding would tip a router's close choices
#: and carry values across a limit. So each token takes every expert, and the limit is out of reach.
ROUTED = {
    "routed": {"form": GPT_OSS, "expert_bias": True},
    "swiglu": {"top_k": 4},
    "clamped": {"top_k": 4, "form": {**GPT_OSS, "limit": 7.0}, "expert_bias": True},
}


def build(kind):
    """Without dropout, since a GPU draws other numbers than the CPU that it is compared with."""
    if kind in ROUTED:
        return models.build("routed", **ROUTED[kind])
    return models.build(kind, **({"dropout": 0.0} if kind == "gpt" else {}))


def train(model, optimizer, clip, after_forward=lambda step: None, **options):
    """Return the loss of each step that it takes, and the weights that this rank has a part of."""
    device = next(model.parameters()).device
    losses = {}

    def loss_of(model, tokens):
        result = models.loss_of(model, tokens.to(device))
        after_forward(step.index)
        return result

    options = {**models.BATCHES, "collate_fn": models.collate, **options}
    for step in flexor.Loop(model, optimizer, models.sentences(), steps=STEPS, **options):
        losses[step.index] = step.run(loss_of)
        clip(model.parameters(), 0.5)
        optimizer.step()
    weights = {
        name.removeprefix("module."): (each.full_tensor() if isinstance(each, DTensor) else each).detach().cpu()
        for name, each in model.named_parameters()
    }
    return {"losses": losses, "weights": weights}


def main(kind, strategy, fault, options):
    import card
    import trail

    def strike(step):
        trail.record("forward", step=step)
        if (step, world.rank) == (FAULT_STEP, world.size - 1) and not trail.count("fault"):
            trail.record("fault")
            if fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            doze()

    card.share()
    trail.record("start")
    world = flexor.init()
    document = {"version": 1, **json.loads(strategy)}
    model, optimizer = flexor.auto_accelerate(build(kind), models.make_optimizer, load_strategy=document)
    result = train(model, optimizer, flexor.clip_grad_norm_, strike, snapshot_every=1, **json.loads(options))
    torch.save(result, trail.FOLDER / f"{world.rank}.pt")
    if kind in ROUTED:
        from flexor.kernels import last_path

        held = model.get_parameter("layers.0.1.down").to_local().shape[0]
        trail.record("experts", held=held, paths=[last_path(op).name for op in ("moe", "moe_backward")])
    trail.record("done", used_nccl=card.used_nccl())
    torch.distributed.destroy_process_group()


def doze():
    time.sleep(600)


if __name__ == "__main__":
    main(*sys.argv[1:])
