"""What a module's ``forward`` may run, read from its code.

A trial call would need inputs and weights, which a model on the meta device or in shards lacks. So branches are not
followed: whatever a function names counts as run.
"""

import contextlib
import dis
import functools
import inspect
import itertools
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType

from torch import nn

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def declared_code(module: nn.Module) -> list[CodeType]:
    """The ``forward`` of each of its classes, overridden or not."""
    forwards = (inspect.unwrap(vars(kind)["forward"]) for kind in type(module).__mro__ if "forward" in vars(kind))
    return [forward.__code__ for forward in forwards if inspect.isfunction(forward)]


def reachable_code(module: nn.Module) -> Iterator[CodeType]:
    """The ``forward`` in force, then what it wraps, inherits or names, nearest first. Other modules are not entered."""
    pending: deque[object] = deque([module.forward])
    seen: dict[int, object] = {}  # which keeps each object, and so its id, alive
    while pending:
        callee = pending.popleft()
        if id(callee) in seen or not callable(callee) or isinstance(callee, type | nn.Module):
            continue
        seen[id(callee)] = callee
        if isinstance(callee, FunctionType):
            yield from _with_nested(callee.__code__)
            pending.extend(_named_by(callee, module))
        elif isinstance(callee, MethodType):
            pending.extend([callee.__func__, callee.__self__])
        elif isinstance(callee, functools.partial):
            pending.extend([callee.func, *callee.args, *callee.keywords.values()])
        else:
            pending.extend(
                [inspect.getattr_static(callee, "__call__", None), *getattr(callee, "__dict__", {}).values()]
            )


def reaches(module: nn.Module, *words: str) -> bool:
    """Whether the reachable code has all these words, as names or as strings."""
    missing = set(words)
    for code in reachable_code(module):
        # A call's keywords are constants, alone or in a tuple.
        constants = (each if isinstance(each, tuple) else (each,) for each in code.co_consts)
        missing.difference_update(code.co_names, *constants)
        if not missing:
            return True
    return False


def skips_child(parent: nn.Module, name: str) -> bool:
    """Whether the module never calls that child. A child that no code names, as in a container, counts as called."""
    is_named = any(name in code.co_names for code in declared_code(parent))
    for code in reachable_code(parent):
        if name in code.co_names:
            is_named = True
            if _may_call(code, name):
                return False
    return is_named


def _may_call(code: CodeType, attribute: str) -> bool:
    """False if the code only reads the attribute, as ``self.child.weight`` and ``getattr(self.child, "weight")`` do."""
    instructions = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for load, after in itertools.pairwise(instructions):
        if load.opname in _ATTRIBUTE_LOADS and load.argval == attribute:
            looks_into = after.opname in (*_ATTRIBUTE_LOADS, "LOAD_CONST") and isinstance(after.argval, str)
            if not looks_into or after.argval in ("forward", "__call__"):
                return True
    return False


def _named_by(function: FunctionType, module: nn.Module) -> list[object]:
    """The variables that it reads, and the attributes that it may take from them, from ``module`` or from ``super``."""
    names = {name for code in _with_nested(function.__code__) for name in code.co_names}
    values: list[object] = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            values.append(cell.cell_contents)
    if function.__globals__.get("__name__", "").partition(".")[0] == "torch":  # whose wrappers hold what they wrap
        return values
    values += [function.__globals__.get(name) for name in names]
    classes = type(module).__mro__
    owners: list[object] = [module, *(value for value in values if isinstance(value, type | ModuleType))]
    owners += [kind for kind in classes if kind.__name__ in names]
    if "super" in names:
        for kind in (kind for kind in classes if any(kind is owner for owner in owners)):
            bases = classes[classes.index(kind) + 1 :]
            values += [next((vars(base)[name] for base in bases if name in vars(base)), None) for name in names]
    return values + [inspect.getattr_static(owner, name, None) for owner in owners for name in names]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
