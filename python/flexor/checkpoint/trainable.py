"""Which parameters train, and in which of an optimizer's groups.

A restarted script sets these up as they were at step 0, so a load must repeat the changes that training has made since.
Any other difference from the snapshot comes from an edit of the script, such as freezing a layer for fine-tuning, and
the load leaves it alone.
"""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .contents import Contents
from .notes import Notes
from .state import Flat

T = TypeVar("T")


class Changes:
    """Compares each state that is saved with what the script had built when it first loaded."""

    def __init__(self) -> None:
        self._trains: dict[str, bool] = {}
        self._groups: dict[str, list[list[str]]] = {}
        self._functions: dict[str, list[Any]] = {}
        self._changed: set[str] = set()

    def before_load(self, flat: Flat) -> None:
        if flat.groups and flat.groups.keys() <= self._groups.keys():
            self._changed.update(self._differences(flat))  # The script goes back to an earlier step.
            return
        self._trains.update(_trains(flat))
        self._groups.update(flat.groups)
        self._functions.update({key: list(functions) for key, functions in _function_lists(flat)})

    def replay(self, flat: Flat, contents: Contents) -> "Replay":
        """Plan the changes to repeat. A load without the saved optimizers only takes weights, so it repeats none."""
        resumes = bool(flat.groups) or not any(notes.groups for notes in contents.notes)
        changed = self._changed.union(*(notes.changed for notes in contents.notes)) if resumes else set()
        return Replay(flat, contents, changed, self._functions)

    def after_load(self, replay: "Replay") -> None:
        self._changed |= replay.changed

    def notes(self, flat: Flat) -> Notes:
        self._changed.update(self._differences(flat))
        functions = {
            key: [_position_of(function, self._functions.get(key, functions)) for function in functions]
            for key, functions in _function_lists(flat)
        }
        groups = {
            f"{key}/state/{name}": index for key, it in flat.groups.items() for name, index in _indices(it).items()
        }
        return Notes(trains=_trains(flat), groups=groups, changed=sorted(self._changed), functions=functions)

    def _differences(self, flat: Flat) -> Iterator[str]:
        """The keys that differ from what the script built.

        If the script has not loaded, its initial setup is unknown. Everything then counts as changed, provided that the
        state has an optimizer.
        """
        for name, trains in _trains(flat).items():
            if self._trains.get(name) != trains and (flat.groups or self._trains.setdefault(name, trains) != trains):
                yield name
        for key, groups in flat.groups.items():
            if (built := self._groups.get(key)) is None:
                yield from (key, f"{key}/state")
            elif built != groups:
                yield from (f"{key}/state/{name}" for name, _ in _indices(built).items() ^ _indices(groups).items())
                if len(built) != len(groups):
                    yield key


class Replay:
    """What a load has to change."""

    def __init__(self, flat: Flat, contents: Contents, changed: set[str], functions: dict[str, list[Any]]) -> None:
        self.changed = changed
        #: The reasons why the saved setup cannot be restored.
        self.obstacles: set[str] = set()
        self._flat = flat
        self._contents = contents
        self._trains = {
            name: trains
            for name in changed & flat.parameters.keys()
            for trains in self._recorded(name, lambda notes, name: notes.trains[name])
        }
        self._functions = [
            (live, self._planned_functions(key, live, functions.get(key, live))) for key, live in _function_lists(flat)
        ]

    def groups(self, key: str, count: int) -> list[list[str]] | None:
        """The names in each of the `count` groups that an optimizer is to have, or None if it cannot have them."""
        live = self._flat.groups[key]
        prefix = f"{key}/state/"
        indices = _indices(live)
        names = [it.removeprefix(prefix) for it in self.changed if it.startswith(prefix)]
        if f"{key}/state" in self.changed:
            names += [*indices, *self._flat.parameters]
        if not names and len(live) == count:
            return live

        for name in names:
            is_here = name in self._flat.tensors and name not in self._flat.aliases
            for index in self._recorded(name, lambda notes, name: notes.groups.get(prefix + name)) if is_here else ():
                if index is None:
                    indices.pop(name, None)
                else:
                    indices[name] = index
        if (len(live) != count and key not in self.changed) or any(index >= count for index in indices.values()):
            self.obstacles.add(f"{key} ({count} groups there, {len(live)} here)")
            return None
        saved = dict.fromkeys(it for notes in self._contents.notes for it in notes.groups if it.startswith(prefix))
        order = {it.removeprefix(prefix): position for position, it in enumerate(saved)}
        is_same = indices == _indices(live) and len(live) == count
        if not self._can_name(key, indices, is_same):
            self.obstacles.add(f"{key} (training has changed its parameters: put their modules in the state)")
            return None
        if is_same:
            return live
        groups: list[list[str]] = [[] for _ in range(count)]
        for name in sorted(indices, key=lambda name: order.get(name, len(order))):
            groups[indices[name]].append(name)
        return groups

    def left_optimizer(self, key: str, groups: list[list[str]]) -> Iterator[str]:
        """The parameters that training has taken out of an optimizer. Their state may have stayed in it."""
        kept = _indices(groups)
        if self.changed:
            for name in self._flat.parameters.keys() - kept.keys():
                state = f"{key}/state/{name}"
                if state in self._contents.values and not any(state in it.groups for it in self._contents.notes):
                    yield name

    def finish(self) -> None:
        for name, trains in self._trains.items():
            self._flat.parameters[name].requires_grad = trains
        for live, functions in self._functions:
            live[:] = functions

    def _recorded(self, name: str, read: Callable[[Notes, str], T]) -> list[T]:
        """The saved value for a parameter, as a list of one, or an empty list if it is unknown.

        It is the value that all ranks with that parameter agree on or, if they disagree, this rank's.
        """
        for records in (self._contents.notes, self._contents.own_notes):
            if len(found := {read(notes, name) for notes in records if name in notes.trains}) == 1:
                return list(found)
        return []

    def _can_name(self, key: str, indices: dict[str, int], is_same: bool) -> bool:
        """Whether every parameter in the planned groups can be identified.

        A parameter that is not in the state is known only by its position. One that is there through a `state_dict()`
        has its data there, but not the Parameter object.
        """
        if not indices.keys() - _indices(self._flat.groups[key]).keys() <= self._flat.parameters.keys():
            return False
        prefix = f"{key}/state/"
        unnamed = {prefix + name: index for name, index in indices.items() if name.startswith("#")}
        if unnamed and not is_same:
            return False
        if not any(it.startswith(f"{prefix}#") for it in self.changed):
            return True
        records = self._contents.own_notes or self._contents.notes
        return unnamed == {it: index for notes in records for it, index in notes.groups.items() if f"{prefix}#" in it}

    def _planned_functions(self, key: str, live: list[Any], built: list[Any]) -> list[Any]:
        positions = next((notes.functions[key] for notes in self._contents.notes if key in notes.functions), None)
        if positions is None or len(positions) == len(live):
            return list(live)
        found = [built[position] for position in positions if position is not None and position < len(built)]
        if len(found) < len(positions):
            self.obstacles.add(
                f"{key} ({len(positions)} functions there, {len(live)} here: a checkpoint holds no code, so give an "
                "added group a function that the scheduler was built with, or build it with all groups)"
            )
        return found


def signature(flat: Flat) -> list[Any]:
    """All that `Changes.notes` depends on."""
    flags = [parameter.requires_grad for parameter in flat.parameters.values()]
    return [flags, flat.groups, [len(functions) for _, functions in _function_lists(flat)]]


def _trains(flat: Flat) -> dict[str, bool]:
    return {name: parameter.requires_grad for name, parameter in flat.parameters.items()}


def _indices(groups: list[list[str]]) -> dict[str, int]:
    return {name: index for index, names in enumerate(groups) for name in names}


def _function_lists(flat: Flat) -> Iterator[tuple[str, list[Any]]]:
    """The `lr_lambdas` of LambdaLR and similar schedulers, which their `state_dict` leaves out."""
    pending = list(flat.objects.items())
    while pending:
        key, item = pending.pop()
        attributes = getattr(item, "__dict__", {})
        if type(item).__name__ == "AcceleratedScheduler":
            pending.append((key, item.scheduler))
        if isinstance(functions := attributes.get("lr_lambdas"), list):
            yield key, functions
        if isinstance(inner := attributes.get("_schedulers"), (list, tuple)):
            pending += [(f"{key}/_schedulers/{position}", it) for position, it in enumerate(inner)]


def _position_of(function: Any, built: list[Any]) -> int | None:
    return next((position for position, it in enumerate(built) if _is_same(function, it)), None)


def _is_same(a: Any, b: Any) -> bool:
    """Compare functions by their code and captured values. A script that rebuilds its scheduler makes new ones."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, functools.partial):
        return _is_same((a.func, a.args, tuple(a.keywords.items())), (b.func, b.args, tuple(b.keywords.items())))
    if isinstance(a, types.FunctionType):
        return _is_same(*(_definition(it) for it in (a, b)))
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return isinstance(a, (int, float, str, bytes)) and a == b


def _definition(function: Any) -> tuple[Any, ...]:
    code = function.__code__
    closure = tuple(cell.cell_contents for cell in function.__closure__ or ())
    return code.co_code, code.co_consts, code.co_names, function.__globals__, function.__defaults__, closure
