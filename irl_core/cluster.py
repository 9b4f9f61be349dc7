"""An `Executor` that runs on a Dask cluster."""

import io
import pickle
import secrets
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from irl_core.errors import ClusterError, InputError
from irl_core.network.network import Network
from irl_core.solver import SymbolicFactorization
from irl_core.utils.executor import LOCAL_EXECUTOR, Executor, Handle
from irl_core.utils.optional_imports import import_optional

_CONNECT_TIMEOUT_S = 5
_WORKER_TIMEOUT_S = 60  # the wait for a first worker, or for one that replaces the last
_PENDING_ITEMS_PER_WORKER = 2
_SHARED_TYPES = Network, SymbolicFactorization  # large and immutable, so each is sent only once


@contextmanager
def connect_cluster(address: str | None) -> Iterator[Executor]:
    """Yield an executor for the Dask scheduler at `address`, or the local one if it is None.

    Raises:
        InputError: The scheduler does not answer, has no worker, or fails during the block.
    """
    if not address:
        yield LOCAL_EXECUTOR
        return
    distributed = import_optional("distributed")
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{address}: no Dask scheduler answers there ({error})") from None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # see `_submit_value`
            yield DaskExecutor(client, address)
    except (
        distributed.KilledWorker,
        distributed.CancelledError,
        distributed.comm.CommClosedError,
    ) as error:
        raise InputError(f"{address}: the cluster failed ({type(error).__name__})") from error
    finally:
        client.close()


class DaskExecutor:
    """An `Executor` on a `distributed.Client`. The scheduler repeats a lost worker's tasks."""

    def __init__(self, client: Any, address: str) -> None:
        self._client = client
        self._address = address
        self._workers: list[str] = []  # as last seen
        # By `id(value)`. Holding the value keeps its id from being reused.
        self._shared_futures: dict[int, tuple[object, Any]] = {}
        self._shared_lock = threading.Lock()

    def get_worker_count(self) -> int:
        return len(self._wait_for_workers())

    def store_value[Value](self, value: Value, worker_index: int = 0) -> Handle[Value]:
        handle: Handle[Value] = self.submit_task(lambda: value, (), worker_index)
        handle.compute(lambda _: None)  # waits, so that unsent values do not accumulate
        return handle

    def submit_task[Result](
        self, function: Callable[..., Result], arguments: Sequence[Any], worker_index: int
    ) -> Handle[Result]:
        dependencies = []

        def index_dependency(value: object) -> int | None:
            if isinstance(value, Handle):
                dependencies.append(value.reference)
            elif isinstance(value, _SHARED_TYPES):
                dependencies.append(self._submit_shared_value(value))
            else:
                return None
            return len(dependencies) - 1

        payload = io.BytesIO()
        pickler = import_optional("cloudpickle").Pickler(payload)
        pickler.persistent_id = index_dependency
        pickler.dump((function, arguments))
        workers = self._workers or self._wait_for_workers()
        future = self._client.submit(
            _run_task,
            payload.getvalue(),
            *dependencies,
            key=f"{getattr(function, '__qualname__', 'task')}-{secrets.token_hex(16)}",
            workers=workers[worker_index % len(workers)],
            allow_other_workers=True,
        )
        return Handle(self, future, worker_index)

    def fetch_value(self, reference: Any) -> Any:
        """Wait for the future `reference` for as long as the cluster has a worker."""
        while True:
            try:
                return reference.result(_WORKER_TIMEOUT_S)
            except TimeoutError:
                self._wait_for_workers()

    def map_ordered[Shared, Item, Result](
        self, function: Callable[[Shared, Item], Result], shared: Shared, items: Iterable[Item]
    ) -> Iterator[tuple[Item, Result]]:
        shared_future = self._submit_shared_value(shared)
        max_pending = _PENDING_ITEMS_PER_WORKER * self.get_worker_count()
        pending: deque[tuple[Item, Any]] = deque()
        for item in items:
            item_future = self._submit_value(item)
            future = self._client.submit(function, shared_future, item_future, pure=False)
            pending.append((item, future))
            if len(pending) > max_pending:
                oldest_item, oldest_future = pending.popleft()
                yield oldest_item, self.fetch_value(oldest_future)
        for item, future in pending:
            yield item, self.fetch_value(future)

    def _submit_value(self, value: object) -> Any:
        """Send `value` as a task. Unlike scattered data, it survives the loss of its worker."""
        return self._client.submit(pickle.loads, pickle.dumps(value), pure=False)

    def _submit_shared_value(self, value: object) -> Any:
        """Return the future of `value`, which is sent only at its first use."""
        with self._shared_lock:
            if id(value) not in self._shared_futures:
                self._shared_futures[id(value)] = value, self._submit_value(value)
            return self._shared_futures[id(value)][1]

    def _wait_for_workers(self) -> list[str]:
        """Return the workers' addresses, once there is at least one."""
        try:
            self._client.wait_for_workers(1, _WORKER_TIMEOUT_S)
        except TimeoutError:
            raise ClusterError(
                f"{self._address}: has no worker; start one with `dask worker`"
            ) from None
        self._workers = sorted(self._client.nthreads()) or self._workers
        return self._workers


def _run_task(payload: bytes, *dependencies: Any) -> Any:
    """Call the function in `payload`, whose persistent ids are indices into `dependencies`."""
    unpickler = pickle.Unpickler(io.BytesIO(payload))
    unpickler.persistent_load = dependencies.__getitem__  # type: ignore[method-assign]
    function, arguments = unpickler.load()
    return function(*arguments)
