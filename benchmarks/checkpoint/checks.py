"""Times the checks that Loop and a save make, as a share of the step of a Llama under DDP.

Run it with `flexor run --nproc-per-node=2`. It takes a snapshot after every step, which is the most that they can cost.
It counts the processor's time, since a check that waits for a slower rank takes nothing from the step.
With a GPU the Llama has 1.1B parameters. The ranks share the card, so each check begins when both have left it idle,
and only its milliseconds count: the step is mostly an all-reduce over sockets.
"""

import collections
import os
import time
from typing import Any

import flexor
import torch
import transformers
from flexor.checkpoint.plan import Plan
from flexor.loop import _loop
from flexor.loop._gradients import Gradients
from flexor.loop._layout import Layout
from flexor.loop._modes import Modes
from flexor.loop._unsaved import OptimizerGuard
from flexor.loop._user_state import UserState
from flexor.runtime.attributes.saved import SavedAttributes
from flexor.runtime.divergence import Divergence
from flexor.runtime.parallel.trainable import Trainable
from flexor.runtime.weight_averages import AverageGuard

#: The first steps set memory up, and the fourth searches the heap for averages, as one in 1,000 does.
WARM_UP = 5
ON_GPU = torch.cuda.is_available()
STEPS = 6 if ON_GPU else 30
#: Layers, width, inner width, heads, key heads and words.
SHAPE = (22, 2048, 5632, 16, 4, 32000) if ON_GPU else (8, 384, 1024, 6, 6, 8000)
CHECKS: dict[str, list[tuple[object, str]]] = {
    "what ranks share": [(Plan, "review")],
    "who has stopped": [(_loop, "poll")],
    "the others": [
        (Trainable, "follow"),
        (Divergence, "observe"),
        (Layout, "check_groups"),
        (Gradients, "_check_has_reduced"),
        (OptimizerGuard, "__call__"),
        (UserState, "record"),
        (SavedAttributes, "entry"),
        (Modes, "has_changed"),
        (AverageGuard, "observe"),
    ],
}

seconds: dict[str, float] = collections.defaultdict(float)


def time_calls(owner: object, name: str, kind: str) -> None:
    function = getattr(owner, name)

    def timed(*args: Any, **kwargs: Any) -> Any:
        if ON_GPU:
            torch.cuda.synchronize()
            torch.distributed.all_reduce(torch.zeros(1))
        began = time.thread_time()
        result = function(*args, **kwargs)
        seconds[kind] += time.thread_time() - began
        return result

    setattr(owner, name, timed)


def main() -> None:
    os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"  # NCCL lets only ranks on different hosts share a card.
    os.environ.update(NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    world = flexor.init()
    for kind, functions in CHECKS.items():
        for owner, name in functions:
            time_calls(owner, name, kind)
    torch.manual_seed(0)
    layers, width, inner, heads, key_heads, words = SHAPE
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=words,
    )
    with world.device:
        model = torch.nn.parallel.DistributedDataParallel(transformers.AutoModelForCausalLM.from_config(config))
    optimizer = torch.optim.AdamW(model.parameters(), fused=ON_GPU)
    samples = torch.randint(words, (999, 128))
    batches: dict[str, Any] = {"global_batch": 2 * world.size, "micro_batch": 2, "steps": WARM_UP + STEPS + 1}
    for step in flexor.Loop(model, optimizer, samples, **batches, snapshot_every=1):
        if step.index == WARM_UP:
            seconds.clear()
            began = time.monotonic()
        if step.index == WARM_UP + STEPS and world.rank == 0:
            total = time.monotonic() - began
            for kind, spent in {"a step": total, **seconds, "all checks": sum(seconds.values())}.items():
                print(f"{kind:20}{1000 * spent / STEPS:9.2f} ms", "" if ON_GPU else f"{spent / total:8.2%}")
        step.run(lambda model, batch: model(batch, labels=batch).loss)
        optimizer.step()


if __name__ == "__main__":
    main()
