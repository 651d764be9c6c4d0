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
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any

from torch import nn

from ...checkpoint.state import module_key, unwrapped
from .. import script
from .timestamps import without_now, without_timestamps

Traits = dict[str, int]
#: The `id` of a configuration, and one of its keys.
Field = tuple[int, object]

#: How the names of strong traits begin. If one of them differs, the script is assumed to be at another trial.
VARIABLE = "the variable "
SETTING = "the model's "
#: If this one differs, it certainly is at another trial.
TRIAL = "the trial's parameters"
STRONG = (VARIABLE, SETTING, TRIAL)
#: The initial weights differ at each start of a script that sets no seed.
WEIGHTS = "weights"
#: How the names of a configuration's single fields begin. They only choose among saved runs: the one with the fewest
#: differences wins, whichever fields change at each start.
FIELD = "the field "

_MAX_SETTINGS = 48
#: How deep a variable is inspected, and how many items of a container are.
_DEPTH = 3
_ITEMS = 64
#: A text in a configuration that may differ at each start: a path, a hexadecimal id, or letters mixed with digits.
_RANDOM_TEXT = re.compile(r"/|(?=[a-f]*\d)[\da-f]{6}|[a-z]\d+[a-z]|\d[a-z]+\d", re.IGNORECASE)
#: So may a text under such a key, whatever it looks like.
_KEY_OF_A_RUN = re.compile(r"(^|_)(id|uuid|dir|path|host|hostname|node|pod)$", re.IGNORECASE)
#: And under one of these, if it has a digit. Without one it is more likely to be the trial's own name.
_KEY_OF_A_NAME = re.compile(r"((run|exp|experiment)_?)?name", re.IGNORECASE)
#: A shorter text is never taken for any of these.
_NAME_LENGTH = 8


def collect(model: nn.Module, weights: str) -> Traits:
    texts = {WEIGHTS: weights, **dict(itertools.islice(_settings_of(model), _MAX_SETTINGS))}
    if optuna := sys.modules.get("optuna"):
        texts[TRIAL] = _trial_in(optuna)
    stack = [(frame, script.nodes_around(frame)) for frame in script.frames()]
    assigned = _assigned_fields(stack)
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


def _assigned_fields(stack: Iterable[tuple[FrameType, list[ast.AST]]]) -> set[Field]:
    """The keys and attributes that the running loops and functions set, perhaps to a time or a port."""
    fields = set()
    for frame, nodes in stack:
        scopes = [node for node in nodes if isinstance(node, ast.For | ast.FunctionDef)]
        statements = [it for scope in scopes for it in ast.walk(scope) if isinstance(it, ast.Assign | ast.AnnAssign)]
        variables = script.variables(frame) if statements else {}
        for statement in statements:
            parts = list(ast.walk(statement))
            contexts = [(_field_of(each, variables), getattr(each, "ctx", None)) for each in parts]
            written = {field for field, context in contexts if field and isinstance(context, ast.Store)}
            # A field that is only converted or scaled still tells trials apart.
            calls = [each for each in parts if isinstance(each, ast.Call)]
            if all(written & {_field_of(it, variables) for it in ast.walk(call)} for call in calls):
                written -= {field for field, context in contexts if isinstance(context, ast.Load)}
            fields |= written
    return fields


def _field_of(node: ast.AST, variables: dict[str, Any]) -> Field | None:
    if (found := _owner_and_key(node, variables)) is None:
        return None
    owner, key = found
    return id(owner), key


def _owner_and_key(node: ast.AST, variables: dict[str, Any]) -> tuple[object, object] | None:
    """The object and the key that an expression such as `config.log["port"]` names, without evaluating it."""
    key: object
    if isinstance(node, ast.Attribute):
        key = node.attr
    elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        key = node.slice.value
    else:
        return None
    if isinstance(node.value, ast.Name):
        owner = variables.get(node.value.id)
    else:
        outer = _owner_and_key(node.value, variables)
        owner = dict.get(_fields_of(outer[0]) or {}, outer[1]) if outer else None
    return None if _fields_of(owner) is None else (owner, key)


def _fields_of(value: Any) -> dict[Any, Any] | None:
    """The entries of a dict, a namespace or a dataclass."""
    kind = type(value)
    if dataclasses.is_dataclass(kind) and not hasattr(value, "__dict__"):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    if issubclass(kind, argparse.Namespace | SimpleNamespace) or dataclasses.is_dataclass(kind):
        return dict(vars(value))
    return value if issubclass(kind, dict) else None


def _traits_of(frame: FrameType, nodes: list[ast.AST], assigned: set[Field]) -> Iterator[tuple[str, str]]:
    """The statement that is running, and the variables of the `for` loops around it.

    A loop variable is often a trial's configuration. That mixes the trial's settings with values that change at each
    start, such as a run id or a port, and the two cannot be told apart for certain. So it is digested in three ways:

    - `VARIABLE` leaves out all that may change at each start: ids, folders, timestamps, and the fields that the script
      assigns. A difference is strong evidence of another trial. But two trials may differ only in what is left out.
    - "exactly" leaves out only the present time and the assigned fields, so it tells those trials apart too. A
      difference may mean nothing, so it is only a reason to look for a saved run that matches better.
    - `FIELD` is one digest for each field, including the assigned ones. If an id changes at each start, "exactly"
      differs from every saved run. The number of differing fields then still shows which run is closest.
    """
    calls = [each for each in nodes if isinstance(each, ast.Call)]
    yield "calls", ast.dump(calls[0]) if calls else ""
    loops = [it for node in nodes for it in ([node] if isinstance(node, ast.For) else getattr(node, "generators", []))]
    is_strong = dict(pair for loop in loops if not script.is_retry(loop, nodes) for pair in _targets_of(loop))
    variables = script.variables(frame) if is_strong else {}
    for name in is_strong.keys() & variables.keys():
        value = variables[name]
        yield f"exactly {name}", _text_of(value, _DEPTH, assigned, is_exact=True)
        for key, item in itertools.islice(dict.items(_fields_of(value) or {}), _ITEMS):
            if isinstance(key, str):
                yield f"{FIELD}{name}.{key}", _text_of(item, _DEPTH - 1, set(), is_exact=True)
        if is_strong[name]:
            yield f"{VARIABLE}`{name}`", _text_of(value, _DEPTH, assigned, is_exact=False)


def _targets_of(loop: ast.For | ast.comprehension) -> Iterator[tuple[str, bool]]:
    """Its variables, and whether each is strong. An index is not: a script may drop finished trials from the list."""
    is_enumerated = isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) == "enumerate"
    for index, name in enumerate(each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name)):
        if name != "_":
            yield name, not (is_enumerated and index == 0)


def _text_of(value: object, depth: int, assigned: set[Field], is_exact: bool, is_run_name: bool = False) -> str:
    """The text to digest for `value`. Unless `is_exact`, it leaves out the texts that may change at each start."""
    if isinstance(value, numbers.Number | enum.Enum | None):
        return str(value)
    if isinstance(value, str | os.PathLike):
        text = str(value)
        if is_exact:
            return without_now(text)
        if depth < _DEPTH and len(text) >= _NAME_LENGTH and (is_run_name or _RANDOM_TEXT.search(text)):
            return ""
        return without_timestamps(os.path.basename(text))
    if inspect.isclass(value) or inspect.isroutine(value):
        return str(getattr(value, "__name__", ""))
    if depth and (fields := _fields_of(value)) is not None:
        texts = []
        for key, item in itertools.islice(dict.items(fields), _ITEMS):
            if (id(value), key) not in assigned:
                texts.append(_text_of(key, depth - 1, assigned, is_exact))
                texts.append(_text_of(item, depth - 1, assigned, is_exact, _names_the_run(key, item)))
        return str(texts)
    if depth and isinstance(value, list | tuple):
        return str([_text_of(each, depth - 1, assigned, is_exact) for each in value[:_ITEMS]])
    return type(value).__name__


def _names_the_run(key: object, item: object) -> bool:
    if not isinstance(key, str):
        return False
    has_digit = isinstance(item, str) and any(map(str.isdigit, item))
    return bool(_KEY_OF_A_RUN.search(key) or (has_digit and _KEY_OF_A_NAME.fullmatch(key)))
