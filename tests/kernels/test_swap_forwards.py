"""``swap_in`` lists a layer only if the ``forward`` that really runs leads to our kernels."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import pytest
import torch
from flexor import kernels
from flexor.accelerate import _forward
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .test_swap import BOTH, build

Change = Callable[[Any], None]
#: A module of the only decoder layer, and the kernel that is reached through it.
PLACES = [("self_attn", "attention"), ("mlp.experts", "moe"), ("mlp", "moe")]


def subclass(module: nn.Module, **members: object) -> None:
    module.__class__ = type("Custom", (type(module),), members)


def own_forward(self: nn.Module, *inputs: Tensor, **named: Tensor) -> Tensor:
    return (*inputs, *named.values())[0]


def replaced_in_a_subclass(module: nn.Module) -> None:
    subclass(module, forward=own_forward)


def replaced_in_the_instance(module: nn.Module) -> None:
    module.forward = MethodType(own_forward, module)


def replaced_under_the_same_name(module: nn.Module) -> None:
    subclass(module, forward=functools.wraps(type(module).forward)(lambda self, *inputs: inputs[0]))


def replaced_and_then_extended(module: nn.Module) -> None:
    replaced_in_a_subclass(module)
    extended_by_super(module)


def replaced_and_then_wrapped(module: nn.Module) -> None:
    replaced_in_the_instance(module)
    wrapped_and_compiled(module)


def replaced_with_super_for_another_method(module: Any) -> None:
    class Custom(type(module)):
        def forward(self, *inputs: Tensor) -> Tensor:
            return inputs[0].to(next(super().parameters()).dtype)

    module.__class__ = Custom


def inherited(module: nn.Module) -> None:
    subclass(module)


def extended_by_super(module: Any) -> None:
    class Custom(type(module)):
        def forward(self, *inputs: Any, **named: Any) -> Any:
            return super().forward(*inputs, **named)

    module.__class__ = Custom


def extended_in_a_helper_method(module: Any) -> None:
    class Custom(type(module)):
        @torch.enable_grad()
        def forward(self, *inputs: Any, **named: Any) -> Any:
            return (lambda: self.compute(*inputs, **named))()

        def compute(self, *inputs: Any, **named: Any) -> Any:
            return super().forward(*inputs, **named)

    module.__class__ = Custom


def kept_in_an_attribute(module: Any) -> None:
    """As the hooks of Hugging Face's accelerate do."""
    module._old_forward = module.forward
    module.forward = functools.partial(lambda self, *inputs, **named: self._old_forward(*inputs, **named), module)


def kept_in_a_callable_object(module: nn.Module) -> None:
    class Wrapper:
        def __init__(self, inner: Callable[..., Any]) -> None:
            self.inner = inner

        def __call__(self, *inputs: Any, **named: Any) -> Any:
            return self.inner(*inputs, **named)

    module.forward = Wrapper(module.forward)


def wrapped_and_compiled(module: nn.Module) -> None:
    _forward.compile_forward(module)
    _forward.wrap_forward(module, lambda forward, *inputs, **named: forward(*inputs, **named))


def wrapped_by_a_strategy(module: nn.Module) -> None:
    _forward.wrap_forward_within_layer(module, lambda forward, *inputs, **named: forward(*inputs, **named))


def changed_model(place: str, change: Change) -> Any:
    model = build("mixtral", num_hidden_layers=1)
    change(model.model.layers[0].get_submodule(place))
    return model


def assert_refused(model: Any, message: str) -> None:
    with pytest.raises(ValueError, match=message):
        kernels.swap_in(model, BOTH)
    assert "flexor" not in (model.config._attn_implementation, model.config._experts_implementation)


@pytest.mark.parametrize(
    "change",
    [
        replaced_in_a_subclass,
        replaced_in_the_instance,
        replaced_under_the_same_name,
        replaced_and_then_extended,
        replaced_and_then_wrapped,
        replaced_with_super_for_another_method,
    ],
)
@pytest.mark.parametrize(("place", "kernel"), [*PLACES, ("", "attention")])
def test_a_forward_that_never_leads_to_the_kernel_is_refused(place: str, kernel: str, change: Change) -> None:
    assert_refused(changed_model(place, change), rf'"{kernel}", which cannot compute model\.layers\.0\..* never calls')


@pytest.mark.parametrize(
    "change",
    [
        inherited,
        extended_by_super,
        extended_in_a_helper_method,
        kept_in_an_attribute,
        kept_in_a_callable_object,
        wrapped_and_compiled,
        wrapped_by_a_strategy,
    ],
)
@pytest.mark.parametrize(("place", "kernel"), PLACES)
def test_a_forward_that_leads_to_the_kernel_is_listed_and_runs_it(place: str, kernel: str, change: Change) -> None:
    model = changed_model(place, change)
    assert kernels.swap_in(model, BOTH) == (["model.layers.0.self_attn"], ["model.layers.0.mlp.experts"])
    with torch.compiler.set_stance("force_eager"):
        model(torch.ones(1, 4, dtype=torch.long))
    assert kernels.last_path(kernel).name == "torch"


def test_experts_whose_class_was_patched_are_refused(monkeypatch: pytest.MonkeyPatch) -> None:
    model = changed_model("mlp.experts", lambda experts: monkeypatch.setattr(type(experts), "forward", own_forward))
    assert_refused(model, "its `forward` never calls transformers' experts interface")


def test_attention_that_always_takes_the_same_implementation_is_refused() -> None:
    def forward(self: nn.Module, *inputs: Tensor) -> Any:
        return ALL_ATTENTION_FUNCTIONS.get("sdpa", sdpa_attention_forward)(self, *inputs)

    model = changed_model("self_attn", lambda layer: subclass(layer, forward=forward))
    assert_refused(model, "its `forward` never calls transformers' attention interface")


def test_a_block_that_only_reads_its_experts_weights_is_refused() -> None:
    """As the MegaBlocks kernel does, which `use_kernels=True` gives GPT-OSS."""

    def forward(self: Any, x: Tensor) -> Tensor:
        return x @ self.experts.down_proj[0] * getattr(self.experts, "alpha", 1.0)

    model = changed_model("mlp", lambda block: subclass(block, forward=forward))
    assert_refused(model, "the `forward` of its parent, Custom, never calls it")


def test_sinks_that_only_the_replaced_forward_passed_on_are_refused() -> None:
    def forward(self: Any, *inputs: Tensor) -> Any:
        return ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation](self, *inputs)

    model = build("gpt_oss")
    subclass(model.model.layers[1].self_attn, forward=forward)
    assert_refused(model, r"layers\.1\.self_attn .* it has attention sinks")
