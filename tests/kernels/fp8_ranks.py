"""Two gloo ranks run an FP8 layer under each strategy, and leave their results in the folder that is the argument."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from flexor import kernels
from flexor.accelerate._apply import apply
from flexor.strategy import Mesh, Strategy
from torch import nn

RANKS = 2
HIDDEN = 136  # As with `inner`, a whole block and a short one.
SHARDED = {"mesh": Mesh(data=RANKS), "sharding": "fsdp"}
DIVIDED = {"mesh": Mesh(data=RANKS, expert=RANKS)}
BF16 = {"precision": "bf16"}
GPT_OSS = kernels.ExpertForm(alpha=1.702, limit=7.0, up_offset=1.0, interleaved=True, transposed=True)
#: A strategy, and the options of `build`.
CASES = {
    "fsdp": (SHARDED, {}),
    "fsdp, bf16, recomputed": (SHARDED | BF16, {"recompute": True}),
    "expert": (DIVIDED, {}),
    "expert, bf16 with float32 weights": (DIVIDED | BF16, {}),
    "expert and fsdp, bf16, checkpointed": (SHARDED | DIVIDED | BF16 | {"activation_checkpointing": True}, {}),
    "expert, GPT-OSS's form": (DIVIDED, {"form": GPT_OSS}),
    "expert, a rank without tokens": (DIVIDED, {"lopsided": True}),
}


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layers = nn.ModuleList([layer])
        self.flexor_architecture = {"layers": "layers"}

    def forward(self, x):
        return self.layers[0](x)[0]


def build(lopsided=False, **options):
    """If `lopsided`, every token chooses the first rank's experts."""
    torch.manual_seed(0)
    layer = kernels.MoE(HIDDEN, 144, 4, 2, selection_bias=True, **options)
    layer.selection_bias[:2] = 2.0 if lopsided else 0.0
    return Model(layer)


def batch(rank):
    """A rank's tokens, and the gradient of their results. Between them, the ranks give an expert over 128 rows."""
    return torch.randn(2, 150 + 20 * rank, HIDDEN, generator=torch.Generator().manual_seed(rank))


def both_passes(model, x, grad):
    x = x.clone().requires_grad_()
    out = model(x)
    out.backward(grad.to(out.dtype))
    return {"out": out.detach().float(), "x": x.grad}


def run_case(strategy, options, rank):
    # `auto_accelerate` would need the executable, which the kernels' tests do not build.
    model, _ = apply(build(**options), torch.optim.SGD, Strategy(**strategy, kernels=("moe_fp8",)))
    results = both_passes(model, *batch(rank))
    results |= {name: weight.grad.full_tensor() for name, weight in model.named_parameters()}
    return {"results": results, "held": model.layers[0].down.to_local().shape[0]}


def run_rank(rank, folder):
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), RANKS), rank=rank, world_size=RANKS)
    torch.save({name: run_case(*case, rank) for name, case in CASES.items()}, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked ranks share the imports, which take longer than the cases.
    torch.multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), RANKS, start_method="fork")
