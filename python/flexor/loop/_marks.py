"""What tells the trials of a sweep apart when they have the same data and learning rate.

A mark is a digest under a name. One that differs may show another trial, or only a value that changes at each start,
so after a restart marks choose among saved runs, and alone never leave an unfinished one behind.
"""

import argparse
import ast
import dataclasses
import enum
import inspect
import itertools
import numbers
import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from types import FrameType, SimpleNamespace
from typing import Any

from torch import nn

from ..checkpoint.state import module_key, unwrapped
from ._source import nodes_around

Marks = dict[str, int]

#: How the names of the firm marks begin. With another value of one, the script is taken to be at another trial.
VARIABLE = "the variable "
SETTING = "the model's "
FIRM = (VARIABLE, SETTING)
#: It differs at each start of a script that sets no seed.
WEIGHTS = "weights"

_MOST_SETTINGS = 48
#: How deep a look into a variable goes, and how many items of a container it takes.
_DEPTH = 3
_ITEMS = 64
#: A text of this length in a configuration may be a random name for the run.
_NAME_LENGTH = 8
_SCOPES = (ast.For, ast.While, ast.FunctionDef)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def take(model: nn.Module, weights: str) -> Marks:
    texts = {WEIGHTS: weights, **dict(itertools.islice(_settings_of(model), _MOST_SETTINGS))}
    for frame in _script_frames():
        for name, text in _marks_of(frame):
            texts[name] = texts.get(name, "") + text
    return {name: zlib.crc32(text.encode(errors="replace")) for name, text in texts.items()}


def differences(mine: Marks, theirs: Marks) -> set[str]:
    """A mark that one side lacks says nothing: the script may have been edited, or the model divided otherwise."""
    return {name for name in mine.keys() & theirs.keys() if mine[name] != theirs[name]}


def undated(text: str) -> str:
    """Without dates and times, which change at each start."""
    return re.sub(r"\d{4,}|\d\d(?:[-_:]\d\d)+", "", text)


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


def _script_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            yield frame
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            return
        frame = frame.f_back


def _marks_of(frame: FrameType) -> Iterator[tuple[str, str]]:
    """The statement that is running, and the variables of the `for` loops around it."""
    if re.search("(site|dist)-packages", frame.f_code.co_filename) and frame.f_globals.get("__name__") != "__main__":
        return  # A library's loops are no sweeps, and its files are slow to parse.
    nodes = nodes_around(frame.f_code, frame.f_lineno)
    calls = [each for each in nodes if isinstance(each, ast.Call)]
    yield "calls", ast.dump(calls[0]) if calls else ""
    loops = [it for node in nodes for it in ([node] if isinstance(node, ast.For) else getattr(node, "generators", []))]
    is_firm = dict(pair for loop in loops if not _is_retry(loop, nodes) for pair in _targets_of(loop))
    for name, value in _variables(frame, list(is_firm)).items():
        yield f"exactly {name}", _text_of(value, _DEPTH, is_exact=True)
        if is_firm[name]:
            yield f"{VARIABLE}`{name}`", _text_of(value, _DEPTH, is_exact=False)


def _is_retry(loop: ast.For | ast.comprehension, nodes: list[ast.AST]) -> bool:
    """It has a `try` around the run, and ends at the first success. Or its variable says so."""
    if ast.unparse(loop.target).strip("_") in ("", "attempt", "retry"):
        return True
    return loop in nodes and any(isinstance(each, ast.Try) for each in nodes[nodes.index(loop) :]) and _leaves(loop)


def _leaves(parent: ast.AST) -> bool:
    """Whether it has a `break` or a `return`, outside inner loops and functions."""
    children = [each for each in ast.iter_child_nodes(parent) if not isinstance(each, _SCOPES)]
    return any(isinstance(each, ast.Break | ast.Return) or _leaves(each) for each in children)


def _targets_of(loop: ast.For | ast.comprehension) -> Iterator[tuple[str, bool]]:
    """Its variables, and whether each is firm. A script that drops finished trials enumerates the others anew."""
    is_enumerated = isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) == "enumerate"
    for place, name in enumerate(each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name)):
        yield name, not (is_enumerated and place == 0)


def _variables(frame: FrameType, names: list[str]) -> dict[str, Any]:
    if not names:
        return {}
    variables = frame.f_locals
    found = {name: variables[name] for name in names if name in variables}
    # Before Python 3.13 a function's frame keeps this copy, which would keep a model alive that the script deletes.
    is_copy = sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(variables) <= 3:  # Otherwise the script holds it too, from `locals()`.
        for name in variables.keys() & {*frame.f_code.co_varnames, *frame.f_code.co_cellvars}:
            del variables[name]
    return found


def _text_of(value: object, depth: int, is_exact: bool) -> str:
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
    if depth and isinstance(value, Mapping | list | tuple):
        items = itertools.islice(itertools.chain(*value.items()) if isinstance(value, Mapping) else value, _ITEMS)
        return str([_text_of(each, depth - 1, is_exact) for each in items])
    return type(value).__name__
