"""Matches a user's state with a snapshot's contents. Matching only plans the load, which `restore` carries out."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from . import agreement, boxes, optimizers, values
from .contents import Contents, Found, Targets
from .errors import ADVICE_ON_DIFFERING, CheckpointError, short_list
from .history import History
from .ranks import Ranks
from .state import (
    Flat,
    PerRank,
    ancestors,
    as_optimizer,
    children,
    is_live,
    is_per_rank,
    is_stateful,
    join,
    module_key,
    unwrapped,
)
from .trainable import Replay


def restore(
    state: MutableMapping[str, Any],
    flat: Flat,
    found: Found,
    history: History,
    ranks: Ranks,
    fill: Callable[[Targets, Contents], None],
) -> bool:
    """Load `found` into `state`, and return whether all of it was used. It is collective."""
    contents = found.contents
    replay = history.changes.replay(flat, contents)
    restoration = Restoration(state, flat, contents, replay, ranks.rank)
    is_all_used = check(restoration.findings, contents, found.step, ranks)

    def fill_targets() -> None:
        for key, tensor in restoration.targets:
            agreement.check_storable(key, tensor)
        fill(restoration.targets, contents)

    ranks.each(fill_targets)
    restoration.finish()
    history.changes.after_load(replay)
    history.infinities.after_load(flat, contents)
    history.ownership.after_load(flat, is_resized=len(contents.sizes) != ranks.size)
    return is_all_used


class Findings(NamedTuple):
    """How one rank's state compares with the snapshot."""

    used: set[str]
    missing: set[str]
    mismatched: set[str]
    #: Keys that are loaded strictly: some rank must use every tensor that the snapshot has below them.
    strict: set[str]
    #: More keys that some rank must use, in addition to the snapshot's tensors that all ranks know of.
    expected: set[str]
    #: Keys that differed between the saving ranks, and cannot be resharded for the loading ranks.
    differing: set[str]


class Restoration:
    def __init__(
        self, state: MutableMapping[str, Any], flat: Flat, contents: Contents, replay: Replay, rank: int
    ) -> None:
        #: The tensors to fill, each with its key in the snapshot.
        self.targets: list[tuple[str, torch.Tensor]] = []
        self.findings = Findings(set(), set(), set(), set(), contents.differing.keys() & contents.tensors, set())
        self._flat = flat
        self._contents = contents
        self._rank = rank
        self._replay = replay
        self._nested = {key for notes in contents.notes for key in notes.objects}
        self._stateless = {key for notes in contents.own_notes for key in notes.stateless}
        self._own_keys = {key: names for notes in contents.own_notes for key, names in notes.keys.items()}
        self._finishers: list[Callable[[], object]] = [replay.finish]
        #: The key that each target is filled from.
        self._filled: dict[int, str] = {}
        self._match_container("", state)
        self.findings.mismatched.update(replay.obstacles)

    def finish(self) -> None:
        """Hand the filled tensors and the plain values to their owners."""
        for finisher in self._finishers:
            finisher()

    def _match(self, key: str, item: Any) -> Any:
        """Plan to load `item`, and return the object that will take its place. That may be `item` itself."""
        if isinstance(item, torch.Tensor):
            self._match_tensor(key, item)
        elif isinstance(item, nn.Module):
            self._match_module(key, unwrapped(item))
        elif optimizer := as_optimizer(item):
            self._match_optimizer(key, optimizer)
        elif isinstance(item, PerRank):
            self._match_per_rank(key, item)
        elif isinstance(item, torch.Generator):
            self._defer(item.set_state, self._saved(key))
        elif is_stateful(item):
            inner = self._flat.wrapped.get((key, id(item)))
            self._defer(item.load_state_dict, self._saved(key) if inner is None else self._match(key, inner))
        elif is_live(item):
            self.findings.strict.add(key)
            return self._match_container(key, item)
        else:
            return self._rebuilt(key)
        return item

    def _match_per_rank(self, key: str, item: PerRank) -> None:
        own = f"{key}/@{self._rank}"
        if self._has(own) or (is_live(item.value) and self._has_below(own)):
            self._defer(setattr, item, "value", self._match(own, item.value))
        elif differing := {it for it in self._contents.own if it == key or it.startswith(f"{key}/")}:
            # The entry was saved without PerRank. The user has added that since, as our error message advises.
            if any(it == own or it.startswith(f"{own}/") for it in self._flat.optimizers):
                self.findings.mismatched.add(f"{key} (a PerRank here and none there)")
                return
            self._defer(setattr, item, "value", self._match(key, item.value))
            self.findings.differing.difference_update(differing)

    def _match_container(self, key: str, container: Any) -> Any:
        loaded = {name: self._match(join(key, name), child) for name, child in children(container)}
        changed = {name: loaded[name] for name, child in children(container) if loaded[name] is not child}
        if changed and isinstance(container, tuple):
            return getattr(container, "_make", tuple)(loaded.values())
        for name, value in changed.items():
            self._defer(operator.setitem, container, name, value)
        if key:
            self._add_plain_entries(key, container)
        return container

    def _add_plain_entries(self, key: str, container: Any) -> None:
        """Restore the saved plain entries that a container with tensors lacks.

        A container of only plain values is replaced whole, so it gets such entries back too.
        """
        saved = self._contents.values.get(key)
        if not values.lists_keys(saved):
            return
        self._check_loadable(key)
        names = self._split_names(key, saved) if saved.get("split") else values.decode(saved["keys"])
        if saved["of"] == "dict" and isinstance(container, MutableMapping):
            present = {join(key, name) for name in container}
            for name in names:
                if (child := join(key, name)) not in present and self._is_plain(child):
                    self._defer(operator.setitem, container, name, self._rebuilt(child))
        elif saved["of"] == "list" and isinstance(container, list):
            rest = itertools.takewhile(self._is_plain, (join(key, name) for name in names[len(container) :]))
            self._defer(container.extend, [self._rebuilt(child) for child in rest])

    def _split_names(self, key: str, saved: dict[str, Any]) -> list[Any]:
        """The keys that this rank loads of a dict whose keys differed between ranks.

        A rank takes the keys that it has now or had at the save. Every key must be taken by some rank.
        """
        live = self._flat.values.get(key)
        names = values.decode(live["keys"]) if values.lists_keys(live) else []
        had = values.decode(self._own_keys.get(key, []))
        names += [name for name in had if name not in names and self._is_plain(join(key, name))] if names else had
        saved_keys = (join(key, name) for name in values.decode(saved["keys"]))
        self.findings.strict.add(key)
        self.findings.expected.update(filter(self._is_plain, saved_keys))
        self.findings.used.update(child for name in names if self._is_plain(child := join(key, name)))
        return list(names)

    def _check_loadable(self, key: str, tensor: torch.Tensor | None = None) -> None:
        if key in self._contents.differing:
            held = () if tensor is None else boxes.held(tensor, key)
            if not self._contents.is_loadable(key, held):
                self.findings.differing.add(key)

    def _match_tensor(self, key: str, tensor: torch.Tensor) -> None:
        self.findings.used.add(key)
        if not (saved := self._contents.tensor(key)):
            self.findings.missing.add(key)
        elif saved.whole != tensor.shape:
            self._check_loadable(saved.key)
            self.findings.mismatched.add(f"{key} ({list(saved.whole)} there, {list(tensor.shape)} here)")
        elif id(tensor) not in self._filled:
            self._check_loadable(saved.key, tensor)
            self._filled[id(tensor)] = saved.key
            self.targets.append((key, tensor))

    def _match_module(self, key: str, module: nn.Module) -> None:
        self.findings.strict.add(key)
        # Lazy modules and quantisation's observers take their shapes from what they load.
        parts = list(module.modules())  # `parameters()` is slower: it builds names, and hashes tensors in Python.
        own = {id(it) for part in parts for it in part._parameters.values() if it is not None and not is_lazy(it)}
        buffers = (it for part in parts for it in part._buffers.values() if it is not None)
        own |= {id(it) for it in buffers if not is_lazy(it) and it.numel()}
        entries = module.state_dict(keep_vars=True)
        for name, item in entries.items():
            entries[name] = (self._match if id(item) in own else self._rebuilt)(module_key(key, name), item)
        # Only extra state and entries from hooks need `load_state_dict`, whose time is quadratic in the number of a
        # module's children.
        if any(id(item) not in own for item in entries.values()):
            self._defer(module.load_state_dict, entries)

    def _match_optimizer(self, key: str, optimizer: Optimizer) -> None:
        """Plan to load an optimizer. Missing state is created from the snapshot, so it need not take a step first."""
        if not self._has(f"{key}/settings"):
            return self.findings.missing.add(key)
        self.findings.strict.add(f"{key}/state")
        settings = self._rebuilt(f"{key}/settings")
        if settings is None or (groups := self._replay.groups(key, len(settings["param_groups"]))) is None:
            return
        parameters = self._regrouped(key, optimizer, groups, settings["param_groups"])
        states = {
            position: self._rebuilt(f"{key}/state/{name}", like=parameter)
            for position, (name, parameter) in enumerate(parameters)
            if self._has(f"{key}/state/{name}") and f"{key}/state/{name}" not in self._stateless
        }
        for name in (name for group in groups for name in group if name.startswith("#")):
            if (own := f"{key}/parameters/{name}") in self._flat.tensors and self._has(own):
                self._match_tensor(own, self._flat.tensors[own].tensor)
        self._defer(optimizers.load, optimizer, settings, states)
        for position, state in states.items():
            name, parameter = parameters[position]
            if not (weights := self._contents.tensor(name)) or weights.dtype == parameter.dtype:
                self._defer(optimizers.undo_casts, optimizer, parameter, state)
        for name in self._replay.left_optimizer(key, groups):
            parameter = self._flat.parameters[name]
            self._defer(optimizers.keep_state, optimizer, parameter, self._rebuilt(f"{key}/state/{name}", parameter))

    def _regrouped(
        self, key: str, optimizer: Optimizer, groups: list[list[str]], settings: list[dict[str, Any]]
    ) -> list[tuple[str, torch.Tensor]]:
        """Plan to give the optimizer these groups, and return the parameters that this rank will keep state for."""
        if groups != self._flat.groups[key]:
            if optimizers.can_regroup(optimizer):
                named = [[(name, self._flat.parameters[name]) for name in group] for group in groups]
                self._defer(optimizers.regroup, optimizer, named, settings)
                return optimizers.local_parameters(optimizer, named)
            self.findings.mismatched.add(f"{key} (training has changed its groups: build it with those that it had)")
        return list(self._flat.parameters_of(optimizer).items())

    def _rebuilt(self, key: str, like: Any = None) -> Any:
        """The state's own object at `key`, to be filled in place. If it has none, what the snapshot has there."""
        if key in self._flat.objects:
            item = self._flat.objects[key]
            return item if key in self._flat.cycles else self._match(key, item)
        if key in self._nested:
            return self.findings.mismatched.add(f"{key} (an object there and none here: make it before the load)")
        return self._saved(key, like)

    def _saved(self, key: str, like: Any = None) -> Any:
        """What the snapshot has at `key`. It reuses the state's tensors where they fit, and otherwise allocates."""
        if stored := self._contents.tensor(key):
            source, dtype, shape = stored
            known = self._flat.tensors.get(key)
            fits = known and (known.tensor.shape, known.tensor.dtype) == (shape, dtype)
            is_free = known and self._filled.get(id(known.tensor), source) == source
            tensor = known.tensor if known and fits and is_free else _new_tensor(key, shape, dtype, like)
            self._match_tensor(key, tensor)
            return tensor
        if key not in self._contents.values:
            return self.findings.missing.add(key)
        self._check_loadable(key)
        saved = self._contents.values[key]
        if not values.lists_keys(saved):
            return values.retyped_throughout(values.decode(saved), self._flat.templates.get(key))
        names = self._split_names(key, saved) if saved.get("split") else values.decode(saved["keys"])
        items = {name: self._rebuilt(join(key, name), like) for name in names}
        if saved["of"] == "list":
            return list(items.values())
        return values.retyped(items if saved["of"] == "dict" else tuple(items.values()), self._flat.templates.get(key))

    def _has(self, key: str) -> bool:
        return key in self._contents.values or self._contents.tensor(key) is not None

    def _is_plain(self, key: str) -> bool:
        return key in self._contents.values and not values.lists_keys(self._contents.values[key])

    def _has_below(self, key: str) -> bool:
        return any(known.startswith(f"{key}/") for known in (*self._contents.tensors, *self._contents.values))

    def _defer(self, function: Callable[..., object], *arguments: Any) -> None:
        self._finishers.append(functools.partial(function, *arguments))


def check(findings: Findings, contents: Contents, step: int, ranks: Ranks) -> bool:
    """Raise an error that names the keys which do not match on any rank. Return whether every tensor is used."""
    mine = findings._replace(used={key for key in findings.used if not is_per_rank(key)})
    used, missing, mismatched, strict, expected, differing = ranks.combine(
        mine, lambda a, b: Findings(*map(operator.or_, a, b))
    )
    if differing:
        raise differing_ranks_error(differing, contents, step)
    expected |= {*contents.tensors, *contents.aliases} - contents.differing.keys()
    unused = {key for key in expected - used if not is_per_rank(key)}
    unexpected = {key for key in unused if not strict.isdisjoint(ancestors(key))}
    kinds: Mapping[str, set[str]] = {"It lacks": missing, "It also has": unexpected, "Shapes differ:": mismatched}
    if differences := [f"{kind} {short_list(keys)}." for kind, keys in kinds.items() if keys]:
        raise CheckpointError(
            f"the checkpoint of step {step} does not fit this state. {' '.join(differences)} "
            "Go back to the model that saved it, or use a new checkpoint path"
        )
    return not unused


def differing_ranks_error(keys: set[str], contents: Contents, step: int) -> CheckpointError:
    size = len(contents.sizes)
    return CheckpointError(
        f"the {size} ranks that saved step {step} differed in {short_list(keys)}, which cannot be resharded: "
        f"resume with {size} ranks in the same layout, or leave it out of the state. {ADVICE_ON_DIFFERING}"
    )


def _new_tensor(key: str, shape: tuple[int, ...], dtype: torch.dtype, like: Any) -> torch.Tensor:
    """Allocate state that does not exist yet. Most optimizer state is laid out like its parameter, `like`."""
    if not isinstance(like, torch.Tensor) or is_lazy(like) or key.endswith("/step"):
        return torch.empty(shape, dtype=dtype, device="cpu")
    if like.shape == shape:
        return torch.empty_like(like, dtype=dtype)
    tensor = torch.empty(shape, dtype=dtype, device=like.device)
    if isinstance(like, DTensor) and shape:
        return DTensor.from_local(tensor, like.device_mesh, [Replicate()] * like.device_mesh.ndim)
    return tensor
