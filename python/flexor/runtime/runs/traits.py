"""What tells the trials of a sweep apart when they have the same data and learning rate.

A mark is a digest under a name. One that differs may show another trial, or only a value that changes at each start,
so after a restart only `TRIAL` leaves an unfinished run behind for a new one.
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
from .timestamps import undated

Marks = dict[str, int]

#: How the names of the firm marks begin. With another value of one, the script is taken to be at another trial.
VARIABLE = "the variable "
SETTING = "the model's "
#: With another value of this one it certainly is.
TRIAL = "the trial's parameters"
FIRM = (VARIABLE, SETTING, TRIAL)
#: It differs at each start of a script that sets no seed.
WEIGHTS = "weights"

_MOST_SETTINGS = 48
#: How deep a look into a variable goes, and how many items of a container it takes.
_DEPTH = 3
_ITEMS = 64
#: A text of this length in a configuration may be a random name for the run.
_NAME_LENGTH = 8


def take(model: nn.Module, weights: str) -> Marks:
    texts = {WEIGHTS: weights, **dict(itertools.islice(_settings_of(model), _MOST_SETTINGS))}
    if optuna := sys.modules.get("optuna"):
        texts[TRIAL] = _trial_in(optuna)
    stack = [(frame, script.nodes_around(frame)) for frame in script.frames()]
    assigned = _assigned_fields(nodes for _, nodes in stack)
    for frame, nodes in stack:
        for name, text in _marks_of(frame, nodes, assigned):
            texts[name] = texts.get(name, "") + text
    return {name: zlib.crc32(text.encode(errors="replace")) for name, text in texts.items()}


def differences(mine: Marks, theirs: Marks) -> set[str]:
    """A mark that one side lacks says nothing: the script may have been edited, or the model divided otherwise."""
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


def _marks_of(frame: FrameType, nodes: list[ast.AST], assigned: set[object]) -> Iterator[tuple[str, str]]:
    """The statement that is running, and the variables of the `for` loops around it."""
    calls = [each for each in nodes if isinstance(each, ast.Call)]
    yield "calls", ast.dump(calls[0]) if calls else ""
    loops = [it for node in nodes for it in ([node] if isinstance(node, ast.For) else getattr(node, "generators", []))]
    is_firm = dict(pair for loop in loops if not script.is_retry(loop, nodes) for pair in _targets_of(loop))
    variables = script.variables(frame) if is_firm else {}
    for name in is_firm.keys() & variables.keys():
        value = variables[name]
        yield f"exactly {name}", _text_of(value, _DEPTH, assigned, is_exact=True)
        if is_firm[name]:
            yield f"{VARIABLE}`{name}`", _text_of(value, _DEPTH, assigned, is_exact=False)


def _targets_of(loop: ast.For | ast.comprehension) -> Iterator[tuple[str, bool]]:
    """Its variables, and whether each is firm. A script that drops finished trials enumerates the others anew."""
    is_enumerated = isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) == "enumerate"
    for place, name in enumerate(each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name)):
        if name != "_":
            yield name, not (is_enumerated and place == 0)


def _text_of(value: object, depth: int, assigned: set[object], is_exact: bool) -> str:
    if isinstance(value, numbers.Number | enum.Enum | None):
        return str(value)
    if isinstance(value, str | os.PathLike):
        if is_exact:
            return str(value)
        return undated(os.path.basename(value)) if depth == _DEPTH or len(str(value)) < _NAME_LENGTH else ""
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
