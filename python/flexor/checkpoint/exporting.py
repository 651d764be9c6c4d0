"""Records what `flexor checkpoint export` needs to know about a transformers or PEFT model.

Only the live model has that information, so it is saved with each snapshot.
"""

import json
import sys
from typing import Any, NamedTuple

import torch
from torch import nn

from .state import Flat, join, module_key

#: Where a PeftModel keeps the model that it adapts. An adapter's file has this before every name.
_BASE = "base_model.model."


class Export(NamedTuple):
    #: Text to write beside the weights, by key.
    files: dict[str, str]
    #: For each model with an adapter: for each tensor to export, the stem of its file and its names there.
    layouts: dict[str, dict[str, tuple[str, list[str]]]]
    #: For each model that cannot be exported, why.
    refusals: dict[str, str]


def describe(flat: Flat) -> Export:
    export = Export({}, {}, {})
    for key, module in flat.modules.items():
        if to_json := getattr(getattr(module, "config", None), "to_json_string", None):
            export.files[join(key, "config.json")] = to_json()
        if "peft" in sys.modules and getattr(module, "peft_config", None):
            try:
                adapter = _active_adapter(module)
                export.layouts[key] = _layout(flat, key, module, adapter)
                export.files[join(key, "adapter_config.json")] = _config(module, adapter)
            except Exception as error:  # A model that cannot be exported must still train.
                export.refusals[key] = str(error)
    return export


def _active_adapter(model: Any) -> str:
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise ValueError(f"it has {len(active)} active adapters")
    if model.peft_config[active[0]].is_prompt_learning:
        raise ValueError("PEFT computes the prompt that it saves")
    if any(getattr(it, "merged_adapters", None) for it in model.modules()):
        raise ValueError("its adapter was merged into the weights")
    return str(active[0])


def _layout(flat: Flat, key: str, model: Any, adapter: str) -> dict[str, tuple[str, list[str]]]:
    """The names to export under: the base model's from before PEFT wrapped it, and the adapter's as PEFT saves it."""
    peft = sys.modules["peft"]
    names = {_name(module_key("", name)): module_key(key, name) for name in model.state_dict(keep_vars=True)}
    names = {name: full for name, full in names.items() if full in flat.tensors}
    stand_ins = {name: torch.empty(flat.tensors[full].tensor.shape, device="meta") for name, full in names.items()}
    sources = {id(stand_in): name for name, stand_in in stand_ins.items()}
    chosen = peft.get_peft_model_state_dict(model, dict(stand_ins), adapter, save_embedding_layers=False)
    if not all(id(it) in sources for it in chosen.values()):
        raise ValueError("PEFT computes some of the tensors that it saves")

    own = _adapters_tensors(model)
    prefix = _BASE if isinstance(model, peft.PeftModel) else ""
    layout = {}
    for saved, stand_in in chosen.items():
        name = sources[id(stand_in)]
        spellings = _spellings(saved.removeprefix(prefix), name.removeprefix(prefix), adapter)
        layout[names[name]] = ("adapter_model", [_BASE + it for it in spellings])
    for name, full in names.items():
        if not name.startswith(own):
            plain = f".{name.removeprefix(prefix)}"
            for wrapper in (".token_adapter.", ".original_module.", ".base_layer."):
                plain = plain.replace(wrapper, ".")
            layout[full] = ("model", [plain[1:]])
    return layout


def _spellings(saved: str, name: str, adapter: str) -> list[str]:
    """The names to write an adapter's tensor under, so that both PEFT and transformers load it.

    transformers has its own loader. It misses some of the names that PEFT writes, and leaves those tensors random.
    """
    if saved.endswith(".lora_magnitude_vector"):
        return [f"{saved}.weight"]
    if ".modules_to_save." in name or ".token_adapter." in name:
        return [saved, f"{name}.".replace(f".{adapter}.", ".default.")[:-1]]
    return [saved]


def _adapters_tensors(model: nn.Module) -> tuple[str, ...]:
    """The name prefixes of all tensors that PEFT has added, for any adapter."""
    return tuple(
        _name(module_key("", f"{name}.{attribute}."))
        for name, module in model.named_modules()
        for kind in ("adapter_layer_names", "other_param_names")
        for attribute in vars(module).get(kind) or getattr(type(module), kind, ())
    )


def _config(model: Any, adapter: str) -> str:
    config = {**model.peft_config[adapter].to_dict(), "inference_mode": True}
    if not isinstance(config.get("init_lora_weights", True), bool):
        # PiSSA and similar methods have already changed the base weights. Loading must not do that again.
        config["init_lora_weights"] = True
    if config.get("task_type") is None:
        kind = type(model.get_base_model() if hasattr(model, "get_base_model") else model)
        kind = next(it for it in kind.__mro__ if not it.__module__.startswith(("torch.distributed", "flexor")))
        config["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return json.dumps(config, indent=2, default=sorted)


def _name(key: str) -> str:
    return key.replace("%2F", "/").replace("%40", "@").replace("%25", "%")
