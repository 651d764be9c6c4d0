"""Collects the router logits of a transformers model whose layers are on several pipeline stages."""

from typing import Any

import torch
from torch import Tensor, nn

from ..strategy import StrategyError
from ._transformers import decoder_of


class Routers:
    """The auxiliary loss needs every layer's router logits, so each stage sends them on with the activations.

    Other per-layer outputs, such as hidden states and attentions, are refused.
    """

    def __init__(self, model: nn.Module) -> None:
        #: The logits of this pass so far. It is empty if the pass does not ask for them.
        self.logits: list[Tensor] = []
        self._are_wanted = False
        if (decoder := decoder_of(model)) is None:
            return
        decoder.register_forward_pre_hook(self._begin, with_kwargs=True)
        decoder.register_forward_hook(self._deliver)
        recorder = (decoder._can_record_outputs or {}).get("router_logits")
        kind = getattr(recorder, "target_class", recorder)
        self._index = getattr(recorder, "index", 1)
        for name, module in decoder.named_modules():
            if kind and isinstance(module, kind) and (getattr(recorder, "layer_name", None) or "") in name:
                module.register_forward_hook(self._record)

    def take(self) -> list[Tensor]:
        """Return the logits and stop recording, so that recomputed layers add nothing."""
        logits = self.logits
        self.logits = []
        self._are_wanted = False
        return logits

    def _begin(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        def is_asked(name: str) -> bool:
            return bool(getattr(decoder.config, name, False) if kwargs.get(name) is None else kwargs[name])

        for name in filter(is_asked, ("output_hidden_states", "output_attentions")):
            raise StrategyError(f"`{name}` is set, and a stage of a pipeline has only some of the layers: unset it")
        if kwargs.get("past_key_values") is not None:
            raise StrategyError("a pipeline keeps no cache of keys and values: pass `use_cache=False`")
        self.logits = []
        self._are_wanted = is_asked("output_router_logits")
        return args, {**kwargs, "use_cache": False}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _record(self, _: nn.Module, _inputs: object, output: Any) -> None:
        if self._are_wanted:
            self.logits.append(output[self._index] if isinstance(output, tuple) else output)

    def _deliver(self, _: nn.Module, _inputs: object, output: Any) -> None:
        if logits := self.take():
            output["router_logits"] = tuple(logits)
