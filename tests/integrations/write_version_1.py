"""What wrote `version-1`, with the executable and the package of commit 642d2a1:

    flexor run --nproc-per-node=2 --max-restarts=0 write_version_1.py version-1

The run fails in its second epoch, between two logs, and the agent stores its last snapshot.
"""

import sys
import tempfile

import flexor
import torch
from torch import nn
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

#: No evaluation after the first counts as better, so the callback ends the run at `STOPS_AT`.
INTERRUPTED_AT = 4
STOPS_AT = 8


class Model(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        nn.utils.vector_to_parameters(torch.linspace(-1, 1, 8), self.parameters())

    def forward(self, features, labels):
        return {"loss": (super().forward(features) - labels).square().mean()}


class StepObserver(TrainerCallback):
    """Tells `on_step` the index of each step that begins."""

    def __init__(self, on_step):
        self._on_step = on_step

    def on_step_begin(self, args, state, control, **_):
        self._on_step(state.global_step)


def train(path, output_dir, on_step, global_batch=None):
    """Return the Trainer at its end. On two ranks its global batch is 4."""
    samples = [{"features": row[:3], "labels": row[3:]} for row in torch.arange(50.0).view(10, 5).sin()]
    args = TrainingArguments(
        str(output_dir),
        use_cpu=True,
        disable_tqdm=True,
        per_device_train_batch_size=2,
        max_steps=12,
        learning_rate=0.1,
        warmup_steps=2,
        logging_steps=3,
        save_strategy="no",
        eval_strategy="steps",
        eval_steps=2,
        metric_for_best_model="loss",
    )
    callbacks = [
        EarlyStoppingCallback(early_stopping_patience=3, early_stopping_threshold=100.0),
        StepObserver(on_step),
    ]
    trainer = Trainer(Model(), args, train_dataset=samples, eval_dataset=samples[:4], callbacks=callbacks)
    flexor.make_elastic(trainer, checkpoint=path, global_batch=global_batch, snapshot_every=1).train()
    return trainer


def interrupt(index):
    if index == INTERRUPTED_AT:
        raise RuntimeError("interrupted")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(sys.argv[1], folder, interrupt)
