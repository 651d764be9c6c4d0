"""Undoes what a step's batches have done to the model and to `state`, so that they can be run again."""

import copy
import functools
import pickle
import zlib
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from ..checkpoint.state import children, is_live, is_stateful
from ..runtime.attributes.mutation import MUTABLE, filled, is_plain_tensor, version_of
from ..runtime.rejoin import CannotRecoverError

#: A larger frozen parameter is not copied. Nor is a larger `state_dict`, until batches are seen to change it.
_ALWAYS_COPIED_BYTES = 1 << 20
#: What every module has, apart from its mode. These hold hooks, parameters, buffers and submodules.
_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}


class Savepoint:
    """`take` it before a step's batches, and `release` it after their commit."""

    def __init__(self) -> None:
        #: A hash of which entries of `state` have changed since the step before. Ranks that do alike agree on it.
        self.changes = 0
        self._undo: list[Callable[[], object]] = []
        #: The tensors that were not copied, each with its name and its version.
        self._watched: list[tuple[str, Tensor, int]] = []
        self._volatile: set[str] = set()
        self._pickled: dict[str, bytes] = {}
        self._seen: dict[int, object] = {}

    @torch.no_grad()
    def take(self, model: nn.Module, entries: MutableMapping[str, Any], others: Mapping[str, Any]) -> None:
        """`entries` is the script's own dict. `others` has more objects to keep."""
        before = self._pickled
        self._pickled = {}
        self._undo = []
        self._watched = []
        self._keep("model", model)
        self._keep_container("state", entries)
        for name, item in others.items():
            self._keep(name, item)
        self._seen = {}
        changed = sorted(name for name, pickled in self._pickled.items() if before and before.get(name) != pickled)
        self.changes = zlib.crc32(repr(changed).encode()) if changed else 0

    def release(self) -> None:
        self._volatile.update(name for name, tensor, version in self._watched if version_of(tensor) != version)
        self._undo = []
        self._watched = []

    def forget_changes(self) -> None:
        """The next `take` sees no change, as a joiner's first does."""
        self._pickled = {}
        self.changes = 0

    @torch.no_grad()
    def roll_back(self) -> None:
        if changed := next((name for name, tensor, version in self._watched if version_of(tensor) != version), None):
            raise CannotRecoverError(f"the step's batches had changed {changed}, of which there was no copy")
        for undo in self._undo:
            undo()

    def _keep(self, name: str, item: Any) -> None:
        if id(item) in self._seen or isinstance(item, Optimizer):
            return
        self._seen[id(item)] = item
        if isinstance(item, Tensor):
            self._keep_tensor(name, item)
        elif isinstance(item, nn.Module):
            for path, module in item.named_modules(prefix=name):
                self._keep_module(path, module)
        elif isinstance(item, torch.Generator):
            state = item.get_state()
            self._undo.append(lambda: item.set_state(state))
        elif is_stateful(item):
            self._keep_object(name, item)
        elif is_live(item):
            self._keep_container(name, item)

    def _keep_tensor(self, name: str, tensor: Tensor) -> None:
        """A change through `.data` leaves the version as it is, so buffers are copied whatever their size."""
        is_wanted = not isinstance(tensor, nn.Parameter) or tensor.nbytes <= _ALWAYS_COPIED_BYTES
        if is_wanted and not tensor.requires_grad and not tensor.is_inference() and is_plain_tensor(tensor.data):
            saved = tensor.data.clone()
            self._undo.append(lambda: torch.equal(tensor, saved) or tensor.resize_as_(saved).copy_(saved))
        else:
            self._watched.append((name, tensor, version_of(tensor)))

    def _keep_module(self, name: str, module: nn.Module) -> None:
        if isinstance(module, DistributedDataParallel):
            return
        attributes = vars(module)
        self._keep_members(attributes)
        self._keep_members(module._buffers)
        own = {key: attributes[key] for key in attributes.keys() - _MODULE_INTERNALS}
        for key, item in (own | module._buffers | module._parameters).items():
            if isinstance(item, Tensor):
                self._keep(f"{name}.{key}", item)
            elif isinstance(item, MUTABLE) and type(item) in MUTABLE:
                self._keep_members(item)

    def _keep_object(self, name: str, item: Any) -> None:
        state = item.state_dict()
        leaves = tree_leaves(state)
        if any(isinstance(leaf, nn.Module) or is_stateful(leaf) for leaf in leaves):
            self._keep(name, state)
            self._undo.append(lambda: item.load_state_dict(state))
            return
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if sum(tensor.nbytes for tensor in tensors) > _ALWAYS_COPIED_BYTES and name not in self._volatile:
            self._watched += [(name, tensor, version_of(tensor)) for tensor in tensors]
            saved = copy.deepcopy(state, {id(tensor): tensor for tensor in tensors})
        else:
            saved = copy.deepcopy(state, {id(tensor): tensor.detach().clone() for tensor in tensors})
        if not tensors:
            self._pickled[name] = _pickled(saved)
        self._undo.append(lambda: item.load_state_dict(copy.deepcopy(saved)))

    def _keep_container(self, name: str, container: Any) -> None:
        if isinstance(container, MUTABLE):
            self._keep_members(container)
        for key, child in children(container):
            path = f"{name}[{key!r}]"
            if is_live(child):
                self._keep(path, child)
                continue
            pickled = _pickled(child)
            self._pickled[path] = pickled
            if pickled and not isinstance(child, int | float | str | None):
                self._undo.append(functools.partial(_restore, path, child, pickled))

    def _keep_members(self, container: dict[Any, Any] | list[Any] | set[Any] | deque[Any]) -> None:
        """Keep which objects it holds, and not their contents."""
        members: Any = copy.copy(container)

        def put_back() -> None:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(members)

        self._undo.append(put_back)


def _pickled(value: object) -> bytes:
    """It is empty for what cannot be pickled, which no snapshot takes either."""
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return b""


def _restore(name: str, value: Any, pickled: bytes) -> None:
    if _pickled(value) != pickled and filled(value, pickle.loads(pickled)) is not value:
        raise CannotRecoverError(f"the step's batches had changed {name}, which cannot be set back in place")
