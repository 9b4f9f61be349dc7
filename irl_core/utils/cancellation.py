"""Cooperative cancellation of computations.

A computation calls `check_cancellation` between its steps. Its caller installs a token with
`use_token`. Without a token, the checks do nothing. The token is a context variable, so it reaches
the threads of `map_in_threads`.

A check may raise or suspend the thread. So call it with no lock held, and with every shared cache
and reused workspace in a valid state.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class OperationCancelled(BaseException):
    """Unwinds a cancelled computation. Like `asyncio.CancelledError`, it is no `Exception`."""


class CancellationToken:
    """A flag that any thread may set. A scheduler may override the two hooks."""

    is_cancelled = False

    def cancel(self) -> None:
        """Make the computation's next check raise OperationCancelled."""
        self.is_cancelled = True

    def check(self) -> None:
        """The hook of `check_cancellation`."""
        if self.is_cancelled:
            raise OperationCancelled

    def check_before_long_step(self) -> None:
        """The hook of `declare_long_step`."""
        self.check()


_current_token: ContextVar[CancellationToken | None] = ContextVar("token", default=None)


@contextmanager
def use_token(token: CancellationToken) -> Iterator[None]:
    """Make the checks within the block consult `token`."""
    previous = _current_token.set(token)
    try:
        yield
    finally:
        _current_token.reset(previous)


def check_cancellation() -> None:
    """Raise OperationCancelled if the result is no longer needed. Call it every few ms of work."""
    token = _current_token.get()
    if token is not None:
        token.check()


def declare_long_step() -> None:
    """Like `check_cancellation`, before an uninterruptible step that may take over about 2 ms.

    If the caller must not block, as on an event loop, this raises OperationCancelled. The caller
    then repeats the whole computation on another thread.
    """
    token = _current_token.get()
    if token is not None:
        token.check_before_long_step()
