"""A worker that trains many cases in one launch: `cases.py CASES.json FOLDER`. It leaves each result in the folder."""

import json
import sys
import warnings
from pathlib import Path
from unittest import mock

import flexor
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from training import ADAMW, CLIP, Sentences, build, collate, prepare_thaw, sample_loss, thaw_at, token_loss


def wrap(model, style, world):
    if "fsdp" in style or "hsdp" in style:
        mesh = None
        if "hsdp" in style:
            replicas = 2 if world.size % 2 == 0 else 1
            mesh = init_device_mesh("cpu", (replicas, world.size // replicas), mesh_dim_names=("replicate", "shard"))
        for unit in (model.block, model):
            fully_shard(unit, mesh=mesh)
    if "ddp" in style:
        model = DistributedDataParallel(
            model,
            find_unused_parameters=len(model.branches) > 0,
            static_graph="static" in style,
            gradient_as_bucket_view="views" in style,
        )
    return torch.compile(model, backend="eager", dynamic=True) if "compiled" in style else model


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(world, style, by_tokens=False, unlabelled=(), noisy=False, branches=False, fp16=False, stop=None, **options):
    # Ranks start from different weights, except where they each keep a shard of their own.
    module = build(seed=0 if "sdp" in style else world.rank, noisy=noisy, branches=branches)
    model = wrap(module, style, world)
    if "zero" in style:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **ADAMW)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, enabled=fp16)
    data = Sentences(augment=noisy, unlabelled=unlabelled)
    options = {"global_batch": 10, "micro_batch": 3, "steps": 7, **options}
    loop = flexor.Loop(
        model, optimizer, data, collate_fn=collate, state={"scheduler": scheduler}, scaler=scaler, **options
    )
    clip = nn.utils.clip_grad_norm_ if "torch" in style else flexor.clip_grad_norm_
    result = {"first": loop.finished_steps, "losses": [], "norms": [], "scales": [], "samples": [], "seen": []}

    def loss_of(model, batch):
        if not step.is_padding:
            result["seen"] += batch["ids"].tolist()
        with torch.autocast("cpu", torch.float16, enabled=fp16):
            return (token_loss if by_tokens else sample_loss)(model, batch)

    for step in loop:
        result["losses"].append(step.run(loss_of))
        scaler.unscale_(optimizer)
        result["norms"].append(whole(clip(model.parameters(), CLIP)).item())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
        result["scales"].append(scaler.get_scale())
        result["samples"].append(step.samples)
        if step.index + 1 == stop:
            loop.stop()
    weights = torch.cat([whole(each.detach()).flatten() for each in module.parameters()])
    return {**result, "weights": weights, "loaded": data.loaded}


def batch_norm(world, exact=False):
    model = nn.BatchNorm1d(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in flexor.Loop(
        model, optimizer, torch.arange(16.0).view(8, 2), global_batch=6, micro_batch=2, steps=2, exact=exact
    ):
        step.run(lambda model, batch: model(batch).square().mean())
        optimizer.step()
    return {"mean": model.running_mean}


def count_calls(world, **options):
    model = nn.Linear(2, 1)
    model.calls = 0
    optimizer = torch.optim.SGD(model.parameters())
    for step in flexor.Loop(model, optimizer, torch.ones(6, 2), global_batch=6, micro_batch=1, **options):
        step.run(lambda model, batch: model(batch).square().mean())
        optimizer.step()
        model.calls += 1.0 + world.rank if world.rank else 1  # An int and floats.
    return {"calls": model.calls}


def norms(world):
    """Of so many gradients that any rounding which depends on the size shows."""
    parameter = torch.zeros(5)
    draws = torch.randn(100, 5, generator=torch.Generator().manual_seed(0))
    found = []
    for parameter.grad in draws:
        found.append(flexor.clip_grad_norm_(parameter, CLIP).item())
    return {"norms": found}


def disagree(world):
    return train(world, "plain", seed=world.rank)


def pause(world, checkpoint):
    """The last rank alone hears of a resize, in the third step."""
    calls = []

    class Channel:
        asked = 0

        def begin(self, first_step, total_steps, in_place):
            calls.append(("open", first_step))

        def wants_pause(self):
            self.asked += 1
            return self.asked == 3 and world.rank == world.size - 1

        def __getattr__(self, name):
            return lambda: calls.append(name)

    class Checkpointer(flexor.Checkpointer):
        def save(self, step, state, persist=False):
            calls.append(("save", step, persist))
            super().save(step, state, persist=persist)

        def flush(self):
            calls.append("flush")
            super().flush()

    with (
        mock.patch("flexor.runtime.session.LoopChannel", Channel),
        mock.patch("flexor.runtime.runs.lookup.Checkpointer", Checkpointer),
    ):
        train(world, "plain", checkpoint=checkpoint, snapshot_every=5)
    return {"calls": calls}


def thaw(world, style, stop=None, **options):
    """The parts take turns to train, and one joins the optimizer late. Each change follows an evaluation."""
    module = build()
    prepare_thaw(module)
    model = wrap(module, style, world)
    early = [*module.embedding.parameters(), *module.head.parameters()]
    if "zero" in style:
        optimizer = ZeroRedundancyOptimizer(early, torch.optim.AdamW, **ADAMW)
    else:
        optimizer = torch.optim.AdamW(early, **ADAMW)
    data = Sentences()
    samples = []
    loop = flexor.Loop(model, optimizer, data, global_batch=10, micro_batch=3, steps=7, collate_fn=collate, **options)
    for step in loop:
        with torch.no_grad():
            sample_loss(model, collate([data[0]]))
        thaw_at(step.index, module, optimizer)
        step.run(sample_loss)
        optimizer.step()
        samples.append(step.samples)
        if step.index + 1 == stop:
            loop.stop()
    return {"samples": samples, "weights": torch.cat([whole(each.detach()).flatten() for each in module.parameters()])}


def leave(world, how, ranks, checkpoint, ring=8):
    """Those `ranks` end the loop in its third step."""

    def make():
        model = build()
        optimizer = torch.optim.AdamW(model.parameters())
        options = {"global_batch": 9, "micro_batch": 3, "steps": 9, "snapshot_every": 9, "collate_fn": collate}
        return model, optimizer, flexor.Loop(model, optimizer, Sentences(), checkpoint=checkpoint, **options)

    model, optimizer, loop = make()
    with mock.patch("flexor.runtime.signals.RING_RANKS", ring):
        for step in loop:
            is_due = step.index == 2 and world.rank in ranks
            if is_due and how == "break first":
                break
            step.run(sample_loss)
            optimizer.step()
            if is_due and how == "break":
                break
            if is_due:
                loop.stop()
    again, _, resumed = make()
    return {
        "steps": (loop.finished_steps, resumed.finished_steps),
        "is_same": again.head.weight.equal(model.head.weight),
    }


def misuse(world, how):
    module = build(branches=how == "unused")
    model = DistributedDataParallel(module)
    optimizer = torch.optim.SGD(model.parameters())
    data = [Sentences()[2]] * 6
    for step in flexor.Loop(model, optimizer, data, global_batch=6, micro_batch=2, steps=1, collate_fn=collate):
        step.run(lambda model, batch: sample_loss(module if how == "bypass" else model, batch))
        optimizer.step()
    return {}


def main(cases, folder):
    world = flexor.init()
    results = {}
    for name, case in json.loads(cases.read_text()).items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            expects_error = case.pop("fails", False)
            try:
                result = globals()[case.pop("run", "train")](world, **case)
            except (ValueError, RuntimeError, FloatingPointError) as error:
                if not (isinstance(error, ValueError) or expects_error):
                    raise
                result = {"error": str(error)}
        results[name] = {**result, "warnings": [str(each.message) for each in caught]}
    torch.save(results, folder / f"{world.rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
