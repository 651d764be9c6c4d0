"""What tells the trials of a sweep apart when they have the same data and learning rate.

A trait is a named digest of something in the script, such as a loop variable or a dropout rate. One that differs may
show another trial, or only a value that changes at each start. So after a restart, only a difference in `TRIAL` makes
a run pass over an unfinished one. Checkpoints hold the names and digests under the key "marks", so neither may change.
"""

import argparse
import ast
import dataclasses
import enum
import inspect
import itertools
import numbers
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any

from torch import nn

from ...checkpoint.state import module_key, unwrapped
from .. import script
from .timestamps import without_timestamps

Traits = dict[str, int]

#: How the names of strong traits begin. If one of them differs, the script is assumed to be at another trial.
VARIABLE = "the variable "
SETTING = "the model's "
#: If this one differs, it certainly is at another trial.
TRIAL = "the trial's parameters"
STRONG = (VARIABLE, SETTING, TRIAL)
#: The initial weights differ at each start of a script that sets no seed.
WEIGHTS = "weights"

_MOST_SETTINGS = 48
#: How deep a variable is inspected, and how many items of a container are.
_DEPTH = 3
_ITEMS = 64
#: A text of this length in a configuration may be a random name for the run.
_NAME_LENGTH = 8


def collect(model: nn.Module, weights: str) -> Traits:
    texts = {WEIGHTS: weights, **dict(itertools.islice(_settings_of(model), _MOST_SETTINGS))}
    if optuna := sys.modules.get("optuna"):
        texts[TRIAL] = _trial_in(optuna)
    stack = [(frame, script.nodes_around(frame)) for frame in script.frames()]
    assigned = _assigned_fields(nodes for _, nodes in stack)
    for frame, nodes in stack:
        for name, text in _traits_of(frame, nodes, assigned):
            texts[name] = texts.get(name, "") + text
    return {name: zlib.crc32(text.encode(errors="replace")) for name, text in texts.items()}


def differences(mine: Traits, theirs: Traits) -> set[str]:
    """The names of those that differ. One that a side lacks is ignored: the script or strategy may have changed."""
    return {name for name in mine.keys() & theirs.keys() if mine[name] != theirs[name]}


def _settings_of(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Activations and dropout rates. Other choices show in the weights' shapes, or may depend on the strategy."""
    for name, module in unwrapped(model).named_modules():
        prefix = module_key("", f"{name}.").lstrip(".")
        kind = type(module)
        if kind.__module__ == nn.ReLU.__module__ and not module._parameters:
            yield f"{SETTING}`{prefix[:-1]}`", kind.__name__
        for attribute, value in vars(module).items():
            if isinstance(value, float) and "drop" in f"{kind.__name__} {attribute}".lower():
                yield f"{SETTING}`{prefix}{attribute}`", repr(value)


def _trial_in(optuna: Any) -> str:
    """The parameters of the Optuna trial that is under way. Reading a distributed trial's own would be collective."""
    for frame in script.frames():
        for item in script.variables(frame).values():
            if issubclass(type(item), optuna.trial.BaseTrial):
                trial = getattr(item, "_delegate", item)
                if isinstance(trial, optuna.Trial):
                    return repr(sorted(trial.params.items()) or trial.number)
    return ""


def _assigned_fields(stack: Iterable[list[ast.AST]]) -> set[object]:
    """The keys and attributes that the running loops and functions set, perhaps to a time or a port."""
    scopes = [node for nodes in stack for node in nodes if isinstance(node, ast.For | ast.FunctionDef)]
    stores = [it for scope in scopes for it in ast.walk(scope) if isinstance(getattr(it, "ctx", None), ast.Store)]
    keys = {it.slice.value for it in stores if isinstance(it, ast.Subscript) and isinstance(it.slice, ast.Constant)}
    return {*keys, *(it.attr for it in stores if isinstance(it, ast.Attribute))}


def _traits_of(frame: FrameType, nodes: list[ast.AST], assigned: set[object]) -> Iterator[tuple[str, str]]:
    """The statement that is running, and the variables of the `for` loops around it."""
    calls = [each for each in nodes if isinstance(each, ast.Call)]
    yield "calls", ast.dump(calls[0]) if calls else ""
    loops = [it for node in nodes for it in ([node] if isinstance(node, ast.For) else getattr(node, "generators", []))]
    is_strong = dict(pair for loop in loops if not script.is_retry(loop, nodes) for pair in _targets_of(loop))
    variables = script.variables(frame) if is_strong else {}
    for name in is_strong.keys() & variables.keys():
        value = variables[name]
        yield f"exactly {name}", _text_of(value, _DEPTH, assigned, is_exact=True)
        if is_strong[name]:
            yield f"{VARIABLE}`{name}`", _text_of(value, _DEPTH, assigned, is_exact=False)


def _targets_of(loop: ast.For | ast.comprehension) -> Iterator[tuple[str, bool]]:
    """Its variables, and whether each is strong. An index is not: a script may drop finished trials from the list."""
    is_enumerated = isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) == "enumerate"
    for index, name in enumerate(each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name)):
        if name != "_":
            yield name, not (is_enumerated and index == 0)


def _text_of(value: object, depth: int, assigned: set[object], is_exact: bool) -> str:
    if isinstance(value, numbers.Number | enum.Enum | None):
        return str(value)
    if isinstance(value, str | os.PathLike):
        if is_exact:
            return str(value)
        return without_timestamps(os.path.basename(value)) if depth == _DEPTH or len(str(value)) < _NAME_LENGTH else ""
    if inspect.isclass(value) or inspect.isroutine(value):
        return str(getattr(value, "__name__", ""))
    if isinstance(value, argparse.Namespace | SimpleNamespace) or dataclasses.is_dataclass(value):
        value = getattr(value, "__dict__", {})
    if depth and isinstance(value, dict):
        pairs = itertools.islice(dict.items(value), _ITEMS)
        value = [part for pair in pairs if pair[0] not in assigned for part in pair]
    if depth and isinstance(value, list | tuple):
        return str([_text_of(each, depth - 1, assigned, is_exact) for each in value[:_ITEMS]])
    return type(value).__name__
