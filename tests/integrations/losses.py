"""Trains with each kind of loss, and under FSDP2 with a crash. Argument: a folder for the results."""

import contextlib
import sys
from pathlib import Path

import flexor
import torch
import trainers
from accelerate import DistributedType, FullyShardedDataParallelPlugin


def train(name, trainer):
    flexor.make_elastic(trainer, global_batch=trainers.GLOBAL_BATCH).train()
    outcome = trainers.outcome(trainer)
    if trainer.is_world_process_zero():
        torch.save(outcome, FOLDER / f"{name}.pt")


def sharded(**options):
    """What `fsdp=True` does on GPUs. Accelerate ignores it on CPUs, where FSDP2 works too."""
    trainer = trainers.make(FOLDER / "fsdp2", train_sampling_strategy="sequential", **options)
    state = trainer.accelerator.state
    state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    state.distributed_type = DistributedType.FSDP
    trainer.is_fsdp_enabled = True
    return trainer


FOLDER = Path(sys.argv[1])
for name, options in trainers.LOSSES.items():
    train(name, trainers.make(FOLDER / name, train_sampling_strategy="sequential", **options))

with contextlib.suppress(trainers.Crash):
    train("fsdp2", sharded(callbacks=[trainers.At(5)]))
    sys.exit("it did not crash")
train("fsdp2", resumed := sharded(callbacks=[trainers.At(1)]))  # A start from zero would crash again.
assert isinstance(resumed.model, torch.distributed.fsdp.FSDPModule)
