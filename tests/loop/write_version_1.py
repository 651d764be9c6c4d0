"""What wrote `version-1`, with the executable and the package of commit 642d2a1:

    flexor run --nproc-per-node=2 --max-restarts=0 write_version_1.py version-1

The run fails in its second epoch, and the agent stores its last snapshot.
"""

import sys

import flexor
import torch
from torch import nn

STEPS = 9
INTERRUPTED_AT = 4


def train(path, fail_at=None):
    """Return the indices of the steps that were taken, the model, and Loop's `state`."""
    model = nn.Linear(3, 2)
    nn.utils.vector_to_parameters(torch.linspace(-1, 1, 8), model.parameters())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    state = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5), "sum_of_indices": 0}
    samples = torch.arange(30.0).view(10, 3).sin()
    options = {"global_batch": 4, "micro_batch": 2, "steps": STEPS, "seed": 7, "snapshot_every": 1}

    indices = []
    for step in flexor.Loop(model, optimizer, samples, checkpoint=path, state=state, **options):
        if step.index == fail_at:
            raise RuntimeError("interrupted")
        step.run(lambda model, batch: model(batch).square().mean())
        optimizer.step()
        state["scheduler"].step()
        state["sum_of_indices"] += step.index
        indices.append(step.index)
    return indices, model, state


if __name__ == "__main__":
    flexor.init()
    train(sys.argv[1], fail_at=INTERRUPTED_AT)
