"""Recognises a scheduler of the script's own, whatever its methods are called, by its writes to `param_groups`."""

import ast
import re
import weakref
from types import CodeType, FunctionType

from ..runtime.script import function_of

_GROUPS = "param_groups"
#: Calls that report something, or that set a rate.
_HARMLESS_CALL = re.compile(r"print|log|warn|write|(?<![a-z])(lrs?|rates?)(?![a-z])")
#: The keys are weak, because a class that is defined in a function may keep a model alive.
_known: "weakref.WeakKeyDictionary[type, frozenset[str]]" = weakref.WeakKeyDictionary()


def attributes_behind_rates(item: object) -> frozenset[str]:
    """The names used by those of its methods that write to a parameter group, and by the methods that they call."""
    if (kind := type(item)) not in _known:
        _known[kind] = _of_class(kind)
    return _known[kind]


def set_up_flags(item: object) -> set[str]:
    """The flags that guard set-up code whose effects no snapshot holds. That code must run again after a restart."""
    numbers = {name for name, value in vars(item).items() if isinstance(value, int | float)}
    all_flags = {name for name, value in vars(item).items() if isinstance(value, bool)}
    functions = filter(None, map(function_of, _methods_of(type(item)).values()))
    nodes = [node for function in functions for node in ast.walk(function) if isinstance(node, ast.stmt)]
    flags: set[str] = set()
    for block in (getattr(node, part, []) for node in nodes for part in ("body", "orelse")):
        parts = [part for statement in block for part in ast.walk(statement)]
        writes_rates = any(isinstance(part, ast.Attribute) and part.attr == _GROUPS for part in parts)
        # A number that the block writes is restored, so running the block again would change it twice.
        stores = [part for part in parts if isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store)]
        writes_numbers = any(part.attr in numbers - all_flags for part in stores)
        if not (writes_rates or writes_numbers) and any(_has_other_effect(part, numbers) for part in parts):
            assignments = [it for it in block if isinstance(it, ast.Assign) and isinstance(it.value, ast.Constant)]
            flags |= {it.attr for each in assignments for it in each.targets if isinstance(it, ast.Attribute)}
    return flags & all_flags


def _has_other_effect(node: ast.AST, numbers: set[str]) -> bool:
    match node:
        case ast.Subscript(slice=ast.Constant(value="lr")):
            return False
        case ast.Subscript(ctx=ast.Store()):
            return True
        case ast.Attribute(ctx=ast.Store(), attr=name):
            return name not in numbers
        case ast.Expr(value=ast.Call(func=function)):
            return not _HARMLESS_CALL.search(ast.unparse(function))
    return False


def _methods_of(kind: type) -> dict[str, CodeType]:
    methods: dict[str, CodeType] = {}
    for base in reversed(kind.__mro__):
        if str(base.__module__).partition(".")[0] not in ("torch", "flexor"):
            members = {name: it.fget if type(it) is property else it for name, it in vars(base).items()}
            methods |= {name: it.__code__ for name, it in members.items() if type(it) is FunctionType}
    methods.pop("__init__", None)
    return methods


def _of_class(kind: type) -> frozenset[str]:
    methods = _methods_of(kind)
    pending = [name for name, code in methods.items() if _GROUPS in code.co_names and _writes_to_a_group(code)]
    names: set[str] = set()
    while pending:
        new = set(methods[pending.pop()].co_names) - names
        names |= new
        pending += new & methods.keys()
    return frozenset(names)


def _writes_to_a_group(code: CodeType) -> bool:
    if (function := function_of(code)) is None:
        return False
    nodes = list(ast.walk(function))
    sources = [(it.target, it.iter) for it in nodes if isinstance(it, ast.For)]
    sources += [(it.targets[0], it.value) for it in nodes if isinstance(it, ast.Assign)]
    groups = {_GROUPS}
    for target, source in sources:
        if _GROUPS in _names_in(source) and not isinstance(target, ast.Subscript):
            groups |= _names_in(target)
    written = [it.value for it in nodes if isinstance(it, ast.Subscript) and isinstance(it.ctx, ast.Store)]
    return any(not groups.isdisjoint(_names_in(each)) for each in written)


def _names_in(node: ast.AST) -> set[str]:
    names = {it.id for it in ast.walk(node) if isinstance(it, ast.Name)}
    return (names | {it.attr for it in ast.walk(node) if isinstance(it, ast.Attribute)}) - {"self"}
