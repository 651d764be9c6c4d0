"""Recognises a scheduler of the script's own, whatever its methods are called, by its writes to `param_groups`."""

import ast
import weakref
from types import CodeType, FunctionType

from ..runtime.script import function_of

_GROUPS = "param_groups"
#: A class that is defined in a function may keep a model alive.
_known: "weakref.WeakKeyDictionary[type, frozenset[str]]" = weakref.WeakKeyDictionary()


def attributes_behind_rates(item: object) -> frozenset[str]:
    """The names used by those of its methods that write to a parameter group, and by the methods that they call."""
    if (kind := type(item)) not in _known:
        _known[kind] = _of_class(kind)
    return _known[kind]


def _of_class(kind: type) -> frozenset[str]:
    methods: dict[str, CodeType] = {}
    for base in reversed(kind.__mro__):
        if str(base.__module__).partition(".")[0] not in ("torch", "flexor"):
            members = {name: it.fget if type(it) is property else it for name, it in vars(base).items()}
            methods |= {name: it.__code__ for name, it in members.items() if type(it) is FunctionType}
    methods.pop("__init__", None)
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
