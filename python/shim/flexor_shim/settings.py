"""State that an import may depend on and that is no module's attribute, such as the working directory."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection, Iterable
from importlib.machinery import PathFinder
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from .imports import namespace_of


class Setting(NamedTuple):
    description: str
    #: An import depends on it if code outside PyTorch uses one of these names.
    names: tuple[str, ...]
    #: Gives the same in a worker that has changed nothing, whichever packages it has imported.
    read: Callable[[], object]


def _in_module(name: str, question: Callable[[Any], object]) -> Callable[[], bool]:
    def read() -> bool:
        try:
            return name in sys.modules and bool(question(sys.modules[name]))
        except AttributeError:  # It is still being imported.
            return False

    return read


def _leading_finders() -> list[object]:
    """Those that come after Python's own, as six's does, can supply only what is missing."""
    finders: list[object] = list(sys.meta_path)
    return finders[: finders.index(PathFinder)] if PathFinder in finders else finders


def _random_state() -> object:
    return sys.modules["random"].getstate() if "random" in sys.modules else None


#: An import that draws an id from `random`, as rich's does, would have moved a generator that the script has seeded.
RANDOM_STATE = Setting("the state of the random module", (), _random_state)
_HOOKS = Setting("the import hooks", (), _leading_finders)
_DTYPE = Setting(
    "PyTorch's default dtype",
    ("get_default_dtype",),
    _in_module("torch", lambda torch: torch.get_default_dtype() != torch.float32),
)
_DEVICE = Setting(
    "PyTorch's default device",
    ("get_default_device",),
    _in_module("torch", lambda torch: torch._C._len_torch_function_stack()),
)
_ALL = (
    RANDOM_STATE,
    _HOOKS,
    _DTYPE,
    _DEVICE,
    Setting("the working directory", ("getcwd", "cwd"), os.getcwd),
    Setting("sys.argv", ("argv", "parse_args", "parse_known_args"), lambda: list(sys.argv)),
    Setting("the root logger", ("hasHandlers",), _in_module("logging", lambda logging: logging.root.handlers)),
    Setting(
        "the process group",
        ("get_rank", "get_world_size"),
        _in_module("torch.distributed", lambda distributed: distributed.is_initialized()),
    ),
)

_at_start: dict[Setting, object] = {}


def note_start() -> None:
    """Call this in a worker, before the script runs."""
    _at_start.update({setting: _read(setting) for setting in _ALL})


def is_changed(setting: Setting) -> bool:
    return _read(setting) != _at_start[setting]


def changed() -> list[str]:
    return [setting.description for setting in filter(is_changed, _ALL)]


def used_by(code: Collection[CodeType], modules: Iterable[ModuleType]) -> list[Setting]:
    """The settings that an import depends on, from the code that it ran and the modules that it made."""
    names = {name for each in code if "/torch/" not in each.co_filename for name in each.co_names}
    torch = sys.modules.get("torch")
    values = (value for module in modules for value in namespace_of(module).values())
    keeps_a_tensor = torch is not None and any(issubclass(type(value), torch.Tensor) for value in values)
    always = [_HOOKS, _DTYPE, _DEVICE] if keeps_a_tensor else [_HOOKS]
    return [setting for setting in _ALL if setting in always or names.intersection(setting.names)]


def _read(setting: Setting) -> object:
    try:
        return setting.read()
    except OSError:  # The working directory has been deleted.
        return None
