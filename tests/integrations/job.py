"""An elastic Trainer that records its samples, dies where a test says so, and trains until it is told to finish."""

import functools
import os
import signal
import time

import flexor
import torch
import trail
import trainers
from transformers import TrainerCallback


class StepObserver(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        trail.record("resumed", step=state.global_step)
        model.register_forward_pre_hook(self.note, with_kwargs=True)

    def on_step_begin(self, *_, **__):
        self.batches = []

    def note(self, model, positional, named):
        self.batches.append(named["input_ids"][:, 0].tolist())

    def on_pre_optimizer_step(self, args, state, *_, **__):
        if trail.take("die"):
            trail.record("die", step=state.global_step + 1)
            os.kill(os.getpid(), signal.SIGKILL)

    def on_step_end(self, args, state, control, **_):
        trail.record("step", step=state.global_step, batches=self.batches)
        time.sleep(0.2)
        torch.distributed.broadcast(is_told := torch.tensor(int(trail.is_told_to_finish())), src=0)
        control.should_training_stop = bool(is_told)


trainer = trainers.make(
    trail.FOLDER / "output",
    model=functools.partial(trainers.gpt, dropout=0.1),
    callbacks=[StepObserver()],
    max_steps=10_000,
    gradient_accumulation_steps=2,
    warmup_steps=20,
)
flexor.make_elastic(trainer, snapshot_every=3)
trainer.train()
if trainer.is_world_process_zero():
    torch.save(trainers.outcome(trainer), trail.FOLDER / "outcome.pt")
