"""Trains a GPT with dropout and `exact=True`. It unfreezes a layer, keeps two kinds of state, and ends with a `break`.

With "calm" nothing else happens. With "doze" the last rank stops once, until the test kills its pod.
"""

import sys

import card
import flexor
import torch
import trail
from divided import doze, models
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

THAW_STEP = 2
FAULT_STEP = 7
LAST_STEP = 10


def main(name):
    card.share()
    world = flexor.init()
    bare = models.build("gpt").to(world.device)
    late = list(bare.parameters())[-4:]
    for parameter in late:
        parameter.requires_grad_(False)
    optimizer = models.make_optimizer(each for each in bare.parameters() if each.requires_grad)
    average = AveragedModel(bare, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    state = {"average": average, "losses": []}
    model = DistributedDataParallel(bare)
    data = {**models.BATCHES, "collate_fn": models.collate}
    options = {"steps": 100, "exact": True, "snapshot_every": 1, "checkpoint": trail.FOLDER / name}
    for step in flexor.Loop(model, optimizer, models.sentences(), **data, state=state, **options):
        trail.record("forward", step=step.index)
        if step.index == THAW_STEP:
            optimizer.add_param_group({"params": [each.requires_grad_() for each in late], "lr": 0.02})
        if (name, step.index, world.rank) == ("doze", FAULT_STEP, world.size - 1) and not trail.count("fault"):
            trail.record("fault")
            doze()
        state["losses"].append(step.run(models.loss_of))
        flexor.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        average.update_parameters(bare)
        if (step.index, world.rank) == (LAST_STEP, world.size - 1):
            break
    result = {"weights": bare.state_dict(), "average": average.state_dict(), "steps": len(state["losses"])}
    torch.save(result, trail.FOLDER / f"{name}.{world.rank}.pt")
    if name != "calm":
        trail.record("done", used_nccl=card.used_nccl())


if __name__ == "__main__":
    main(*sys.argv[1:])
