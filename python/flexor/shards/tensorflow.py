"""Shards for TensorFlow: as batches of a `tf.data` pipeline, and as functions on a ClusterCoordinator's workers."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from ._shards import Shard, Shards

#: What an op raises for a record that it cannot use.
_BAD_DATA = (tf.errors.InvalidArgumentError, tf.errors.DataLossError)
_FROM_A_SERVER = "GRPC error information from remote target /job:ps"
#: How often to ask for a shard again, in seconds, while there was none and others are being trained on.
_RETRY_S = 1.0


def batches(shards: Shards, read: Callable[[Any], Any]) -> Iterator[Any]:
    """Yield the elements of `read(indices)` for each shard, where `indices` is a Dataset of its records' numbers.

    `read` returns a Dataset, and may prefetch. A shard is finished when the element after its last is asked for, so
    give this to the training loop itself, and to nothing that reads ahead.
    """

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)])  # type: ignore[untyped-decorator]
    def pipeline(records: Any) -> Any:
        return read(tf.data.Dataset.from_tensor_slices(records))

    for shard in shards:
        yield from pipeline(tf.constant(shards.records(shard), tf.int64))


def dispatch(
    coordinator: Any,
    shards: Shards,
    train: Callable[..., Any],
    arguments: Callable[[Shard], Sequence[Any]] = lambda shard: (shard.start, shard.stop),
    stop: threading.Event | None = None,
) -> Iterator[tuple[Shard, Any]]:
    """Run `train(*arguments(shard))` for each shard on whichever worker is free, and yield the shard and the result.

    Call it in the chief. `train` is traced once, as a `tf.function`, with whole numbers as int64 tensors. A worker's
    loss and an error in the data each count as one of the shard's attempts. Setting `stop` ends it within a second,
    with no wait for the shards that are being trained on.
    """
    workers = sum(device.name.startswith("/job:worker/") for device in tf.config.list_logical_devices("CPU"))
    # Two calls per worker: one runs and one is queued in the chief. So no worker idles while the script saves or a
    # result comes back.
    dispatcher = _Dispatcher(coordinator, train, slots=2 * workers)
    shards._become_dispatcher()
    try:
        while not (stop and stop.is_set()):
            while dispatcher.has_room() and (shard := shards.take(wait=False)):
                dispatcher.start(shard, arguments(shard))
            if dispatcher.is_idle() and shards.progress().is_over:
                return
            with contextlib.suppress(queue.Empty):
                shard, outcome = dispatcher.next_outcome()
                if isinstance(outcome, _Retry):
                    shards.put_back(shard, outcome.failure)
                else:
                    shards.finish(shard)
                    yield shard, outcome
        shards.close()
    except GeneratorExit:
        shards.close()
        raise


class _Retry:
    """In place of a result: the shard must be handed out again."""

    def __init__(self, failure: str | None) -> None:
        self.failure = failure


class _Dispatcher:
    """Schedules calls on a ClusterCoordinator, and reports when a worker was lost.

    A ClusterCoordinator silently reruns a lost worker's function, without limit. So each call first writes its ticket
    number to a parameter server. A call that finds its ticket already there is a rerun, and returns at once. The queue
    then decides what happens to the shard.
    """

    def __init__(self, coordinator: Any, train: Callable[..., Any], slots: int) -> None:
        self._coordinator = coordinator
        self._train = tf.function(train)
        self._free = list(range(slots))
        self._slots = slots
        self._tickets = 0
        self._outcomes: queue.Queue[tuple[int, Shard, Any]] = queue.Queue()
        with tf.device("/job:ps/task:0"):
            self._started_tickets = tf.Variable(tf.zeros(slots, tf.int64), trainable=False)
        self._once = tf.function(self._train_once)

    def has_room(self) -> bool:
        return bool(self._free)

    def is_idle(self) -> bool:
        return len(self._free) == self._slots

    def start(self, shard: Shard, arguments: Sequence[Any]) -> None:
        slot = self._free.pop()
        self._tickets += 1
        values = (slot, self._tickets, *arguments)
        tensors = [tf.convert_to_tensor(it, tf.int64 if type(it) is int else None) for it in values]
        try:
            result = self._coordinator.schedule(self._once, args=tensors)
        except tf.errors.OpError as error:  # An earlier call's error has cancelled this call.
            _retry_or_raise(error)
            self._outcomes.put((slot, shard, _Retry(None)))
        else:
            threading.Thread(target=self._await, args=(slot, shard, result), daemon=True).start()

    def next_outcome(self) -> tuple[Shard, Any]:
        slot, shard, outcome = self._outcomes.get(timeout=_RETRY_S)
        self._free.append(slot)
        if isinstance(outcome, tf.errors.OpError):
            retry = _retry_or_raise(outcome)
            try:
                self._coordinator.join()  # It accepts no more calls until it has raised the first error itself.
            except tf.errors.OpError as error:
                _retry_or_raise(error)
            return shard, retry
        if isinstance(outcome, BaseException):
            raise outcome
        return shard, outcome

    def _await(self, slot: int, shard: Shard, result: Any) -> None:
        try:
            is_first, value = result.fetch()
            outcome = value if is_first else _Retry("the worker that trained on them was lost")
        except Exception as error:
            outcome = error
        self._outcomes.put((slot, shard, outcome))

    def _train_once(self, slot: Any, ticket: Any, *arguments: Any) -> tuple[Any, Any]:
        is_first = self._started_tickets.sparse_read(slot) != ticket
        self._started_tickets.scatter_update(tf.IndexedSlices(ticket, slot))
        outputs = self._train.get_concrete_function(*arguments).structured_outputs

        def train() -> Any:
            result = self._train(*arguments)
            return () if result is None else result

        def skip() -> Any:
            return () if outputs is None else tf.nest.map_structure(lambda it: tf.zeros([], it.dtype), outputs)

        return is_first, tf.cond(is_first, train, skip)


def _retry_or_raise(error: Any) -> _Retry:
    """Raise `error`, unless it comes from bad data, or from the cancellation of other calls that follows bad data.

    While it cancels calls, a ClusterCoordinator also raises the loss of a worker, which it otherwise hides.
    """
    text = str(error)
    is_from_restart = any(words in text for words in ("unknown device", "remote_handle", "device is not remote"))
    is_a_loss = is_from_restart or isinstance(error, (tf.errors.UnavailableError, tf.errors.AbortedError))
    if isinstance(error, tf.errors.CancelledError) or (
        is_a_loss and "/job:worker" in text and _FROM_A_SERVER not in text
    ):
        return _Retry(None)
    if isinstance(error, _BAD_DATA) and not is_a_loss:
        return _Retry(_summary_of(error))
    raise error


def _summary_of(error: Any) -> str:
    """The line with the op's own error. It is between the op's stack trace and the `[[...]]` lines that follow."""
    lines = [line for line in error.message.splitlines() if line.strip()]
    ends = next((position for position, line in enumerate(lines) if line.lstrip().startswith("[[")), len(lines))
    return str(lines[max(ends - 1, 0)].strip()) if lines else type(error).__name__
