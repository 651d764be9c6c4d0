"""A strategy that has been fitted to a round. The rules are in `crates/api/src/strategy`."""

from dataclasses import dataclass, field
from typing import Any, Literal

#: A strategy as it is written: what a YAML or JSON file holds.
Document = dict[str, Any]


class StrategyError(ValueError):
    """A strategy is malformed, or does not fit the round or the model."""


@dataclass(frozen=True)
class Mesh:
    """The size of each dimension.

    In rank order `tensor` varies fastest, then `context`, `data` and `pipeline`. `expert` divides the ranks of
    `context` and `data`.
    """

    data: int = 1
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    context: int = 1


@dataclass(frozen=True)
class Pool:
    """One pool's part of the round."""

    name: str
    first_rank: int
    ranks: int
    #: The pool's own mesh, if the strategy gives it one.
    mesh: Mesh | None = None


@dataclass(frozen=True)
class Strategy:
    """A fitted strategy, in which every `auto` has been replaced by a number."""

    #: The mesh of the whole round. None if the pools' own meshes differ in more than their number of stages.
    mesh: Mesh | None = Mesh()
    sharding: Literal["none", "zero1", "fsdp", "hsdp"] = "none"
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    activation_checkpointing: bool = False
    compile: bool = False
    kernels: tuple[Literal["attention", "moe", "moe_fp8"], ...] = ()
    #: How many layers the model has, according to the strategy.
    layers: int | None = None
    #: The number of layers on each stage. If None, it is chosen by the speed of the devices.
    layer_split: tuple[int, ...] | None = None
    pools: tuple[Pool, ...] = ()
    #: The document that it was fitted from, with all its alternatives.
    document: Document = field(default_factory=dict, compare=False)
