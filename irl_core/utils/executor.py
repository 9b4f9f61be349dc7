"""Values that stay where they were computed, in this process or on a cluster's workers.

Code that is written with `Handle` and `Partitioned` runs on both. Its functions must be
deterministic and must not modify their arguments, since a cluster repeats a lost worker's tasks.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import add, getitem
from typing import Any, Protocol


class Executor(Protocol):
    """Runs tasks and holds their results. `irl_core.cluster` implements it for Dask."""

    def get_worker_count(self) -> int:
        """Return the number of partitions that keeps every worker busy."""

    def store_value[Value](self, value: Value, worker_index: int = 0) -> Handle[Value]:
        """Send `value` to a worker, and return once this process no longer needs to hold it."""

    def submit_task[Result](
        self, function: Callable[..., Result], arguments: Sequence[Any], worker_index: int
    ) -> Handle[Result]:
        """Start `function(*arguments)`, with each of this executor's handles replaced by its value.

        `worker_index` is a preference, modulo the number of workers.
        """

    def fetch_value(self, reference: Any) -> Any:
        """Return the value of a `Handle.reference`, or raise the error of its task."""

    def map_ordered[Shared, Item, Result](
        self, function: Callable[[Shared, Item], Result], shared: Shared, items: Iterable[Item]
    ) -> Iterator[tuple[Item, Result]]:
        """Yield each item with `function(shared, item)`, in order, with bounded read-ahead."""


class LocalExecutor:
    """An `Executor` that runs each task at once, in the calling thread."""

    def get_worker_count(self) -> int:
        return 1

    def store_value[Value](self, value: Value, worker_index: int = 0) -> Handle[Value]:
        return Handle(self, value, worker_index)

    def submit_task[Result](
        self, function: Callable[..., Result], arguments: Sequence[Any], worker_index: int
    ) -> Handle[Result]:
        values = [_replace_handles(argument, Handle.fetch) for argument in arguments]
        return Handle(self, function(*values), worker_index)

    def fetch_value(self, reference: Any) -> Any:
        return reference

    def map_ordered[Shared, Item, Result](
        self, function: Callable[[Shared, Item], Result], shared: Shared, items: Iterable[Item]
    ) -> Iterator[tuple[Item, Result]]:
        for item in items:
            yield item, function(shared, item)


LOCAL_EXECUTOR: Executor = LocalExecutor()


@dataclass(frozen=True, eq=False)
class Handle[Value]:
    """A value that `executor` holds for as long as the handle exists."""

    executor: Executor
    reference: Any  # the value itself, or a future
    worker_index: int = 0

    def apply[Result](self, function: Callable[..., Result], *arguments: Any) -> Handle[Result]:
        """Return the handle of `function(value, *arguments)`, which runs where the value is.

        The function receives a `Handle` as its value, and a `Partitioned` as a list of values.
        Handles of `LOCAL_EXECUTOR` may be mixed with those of one other executor.
        """
        return _submit_task(function, (self, *arguments), self.worker_index)

    def compute[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(value, *arguments)`, which is evaluated where the value is."""
        return self.apply(function, *arguments).fetch()

    def get_item(self, key: Any) -> Handle[Any]:
        """Return the handle of `value[key]`."""
        return self.apply(getitem, key)

    def fetch(self) -> Value:
        """Return the value in this process."""
        value: Value = self.executor.fetch_value(self.reference)
        return value

    def assign_worker(self, worker_index: int) -> Handle[Value]:
        """Return a handle of the same value, whose tasks prefer the worker at `worker_index`."""
        return replace(self, worker_index=worker_index)

    def scatter_items[Item](self: Handle[list[Item]], item_count: int) -> Partitioned[Item]:
        """Return the items of a list as partitions, each assigned to the worker of its index."""
        return Partitioned(
            [self.get_item(index).assign_worker(index) for index in range(item_count)]
        )


@dataclass(frozen=True, eq=False)
class Partitioned[Value]:
    """A value for each partition of some data. There is at least one partition."""

    handles: Sequence[Handle[Value]]

    @classmethod
    def from_value(cls, value: Value, executor: Executor = LOCAL_EXECUTOR) -> Partitioned[Value]:
        """Return `value` as a single partition."""
        return cls([executor.store_value(value)])

    @property
    def partition_count(self) -> int:
        return len(self.handles)

    @property
    def executor(self) -> Executor:
        return _find_executor(self.handles)

    def map[Result](self, function: Callable[..., Result], *arguments: Any) -> Partitioned[Result]:
        """Return `function(value, *arguments)` for each partition.

        Of a `Partitioned` argument, each call receives the partition with the same index.
        """
        results = []
        for index, handle in enumerate(self.handles):
            partition_arguments = [
                argument.handles[index] if isinstance(argument, Partitioned) else argument
                for argument in arguments
            ]
            results.append(handle.apply(function, *partition_arguments))
        return Partitioned(results)

    def get_item(self, key: Any) -> Partitioned[Any]:
        """Return `value[key]` for each partition. `key` may be partitioned too."""
        return Partitioned(self.map(getitem, key).handles)

    def reduce[Result](
        self,
        function: Callable[..., Result],
        *arguments: Any,
        worker_index: int = 0,
    ) -> Handle[Result]:
        """Return the handle of `function(values, *arguments)`. One worker receives all values."""
        return _submit_task(function, (self, *arguments), worker_index)

    def compute_sum(self) -> Value:
        """Return the sum of the partitions, which are numbers or arrays of one shape."""
        total: Value = functools.reduce(add, map(Handle.fetch, self.handles))
        return total

    def fetch(self) -> list[Value]:
        """Return every partition in this process."""
        return [handle.fetch() for handle in self.handles]


def _submit_task[Result](
    function: Callable[..., Result], arguments: Sequence[Any], worker_index: int
) -> Handle[Result]:
    """Submit the task to the executor of the handles among `arguments`."""
    handles: list[Handle[Any]] = []
    for argument in arguments:
        _replace_handles(argument, handles.append)
    executor = _find_executor(handles)

    def fetch_if_local(handle: Handle[Any]) -> Any:
        return handle if handle.executor is executor else handle.fetch()

    task_arguments = [_replace_handles(argument, fetch_if_local) for argument in arguments]
    return executor.submit_task(function, task_arguments, worker_index)


def _find_executor(handles: Iterable[Handle[Any]]) -> Executor:
    executors = (handle.executor for handle in handles if handle.executor is not LOCAL_EXECUTOR)
    return next(executors, LOCAL_EXECUTOR)


class _HandleList(list[Any]):
    """The partitions of an argument. Unlike in a plain list, its items may be handles."""


def _replace_handles(argument: Any, function: Callable[[Handle[Any]], Any]) -> Any:
    """Return `argument` with `function` applied to it or its partitions, if those are handles."""
    if isinstance(argument, Handle):
        return function(argument)
    if isinstance(argument, Partitioned):
        argument = _HandleList(argument.handles)
    if isinstance(argument, _HandleList):
        return _HandleList(_replace_handles(item, function) for item in argument)
    return argument
