"""Running the service under uvicorn, in one process or several."""

import functools
import gc
import ipaddress
import logging.config
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors.multiprocess import SIGNALS, Multiprocess

from irl_core.errors import InputError, NoModelError
from routecast.service.app import create_app
from routecast.service.closure_watcher import check_closures
from routecast.service.logs import LOGGING_CONFIG
from routecast.service.metrics import MULTIPROCESS_DIRECTORY_VARIABLE
from routecast.service.polling import poll_in_background
from routecast.service.remote_sync import PULL_INTERVAL_S, pull_remote_store
from routecast.settings import Settings
from routecast.storage.model_store import Store

_SHUTDOWN_TIMEOUT_S = 25  # within the 30 s that Kubernetes allows
_WORKER_HANG_TIMEOUT_S = 120  # a first start compiles the kernels
# The event loop releases the GIL many times in a request, and may wait this long to get it back.
_GIL_SWITCH_INTERVAL_S = 0.0002


class _WorkerSupervisor(Multiprocess):
    """uvicorn's supervisor, changed to notice at once when a worker dies during a health check."""

    def keep_subprocess_alive(self) -> None:
        # While this process holds the worker's end of the health check pipe, the worker's death
        # gives no EOF, and the check waits for the whole of `_WORKER_HANG_TIMEOUT_S`.
        for worker in self.processes:
            worker.child_conn.close()
        super().keep_subprocess_alive()


def check_address(settings: Settings) -> None:
    """Raise InputError if the address is in use, or would expose the service without a key."""
    host = settings.host
    try:
        addresses = socket.getaddrinfo(host or None, settings.port, flags=socket.AI_PASSIVE)
        is_loopback = all(ipaddress.ip_address(address[0]).is_loopback for *_, address in addresses)
        if not (is_loopback or settings.no_auth or settings.api_key):
            raise InputError(
                f"{host} is open to other machines: set ROUTECAST_API_KEY, or pass `no_auth=True`"
            )
        family, *_, address = addresses[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"can't listen on {host}:{settings.port} ({error})") from error


def serve(settings: Settings) -> None:
    """Serve until SIGINT or SIGTERM. An empty store is served once it has a model.

    Raises:
        InputError: The address, the store or the closures file is unusable.
    """
    check_address(settings)
    store_location = settings.get_required("store")
    logging.config.dictConfig(LOGGING_CONFIG)
    with ExitStack() as stack:
        stack.enter_context(_handle_signals())
        # With one worker, `_create_worker_app` changes the caller's interpreter.
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        stack.callback(gc.unfreeze)
        runtime_directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="routecast-"))
        )
        cache_directory = runtime_directory / "cache"
        store = Store.at(store_location, live_only=True, fallback_cache_directory=cache_directory)
        stack.callback(store.close)
        if store.mirror is not None:
            pull = functools.partial(pull_remote_store, store)
            stack.enter_context(poll_in_background(pull, PULL_INTERVAL_S))
        _check_store(settings, store)

        config = uvicorn.Config(
            functools.partial(_create_worker_app, settings, store.directory, cache_directory),
            factory=True,
            host=settings.host,
            port=settings.port,
            workers=settings.workers,
            log_config=LOGGING_CONFIG,
            access_log=False,
            ws="none",
            timeout_keep_alive=settings.keep_alive_seconds,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
            timeout_worker_healthcheck=_WORKER_HANG_TIMEOUT_S,
        )
        with suppress(KeyboardInterrupt):
            if settings.workers == 1:
                _run_single_worker(config)
            else:
                _run_workers(config, runtime_directory / "metrics")


def _check_store(settings: Settings, store: Store) -> None:
    """Fail before listening. Loading the model also builds the cache entry that workers map."""
    time_zone = "UTC"
    with suppress(NoModelError):
        _, model = store.load_live()
        time_zone = model.time_zone
    check_closures(settings, store, time_zone)


def _create_worker_app(settings: Settings, store_directory: Path, cache_directory: Path) -> FastAPI:
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_S)
    # A full collection stops every thread. Freezing exempts the imported modules from it, and comes
    # before the model is loaded, so that a replaced model is still freed.
    gc.collect()
    gc.freeze()
    store = Store.at(store_directory, fallback_cache_directory=cache_directory)
    return create_app(settings, store)


def _run_single_worker(config: uvicorn.Config) -> None:
    server = uvicorn.Server(config)
    server.run()
    if not server.started:
        sys.exit(STARTUP_FAILURE)


def _run_workers(config: uvicorn.Config, metrics_directory: Path) -> None:
    metrics_directory.mkdir()
    os.environ[MULTIPROCESS_DIRECTORY_VARIABLE] = str(metrics_directory)
    try:
        with config.bind_socket() as listener:
            _WorkerSupervisor(config, sockets=[listener]).run()
    finally:
        del os.environ[MULTIPROCESS_DIRECTORY_VARIABLE]


@contextmanager
def _handle_signals() -> Iterator[None]:
    """Make SIGTERM unwind the stack, and restore all handlers that uvicorn replaces.

    uvicorn raises SIGTERM again after its shutdown. By default that would kill the process before
    it deletes its temporary copies of the model.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handlers = {number: signal.getsignal(number) for number in SIGNALS}
    signal.signal(signal.SIGTERM, _exit_successfully)
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            if handler is not None:  # None is a handler that was not installed from Python
                signal.signal(number, handler)


def _exit_successfully(signal_number: int, _frame: object) -> None:
    """SIGTERM is the normal way to stop a service. A repeated one must not abort the clean-up."""
    signal.signal(signal_number, signal.SIG_IGN)
    sys.exit(0)
