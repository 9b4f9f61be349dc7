import pytest

from irl_core.utils.cancellation import (
    CancellationToken,
    OperationCancelled,
    check_cancellation,
    declare_long_step,
    use_token,
)
from irl_core.utils.threads import map_in_threads


@pytest.mark.parametrize("check", [check_cancellation, declare_long_step])
def test_check_raises_only_under_a_cancelled_token(check):
    token = CancellationToken()
    with use_token(token):
        check()
        token.cancel()
        with pytest.raises(OperationCancelled):
            check()
    check()


def test_token_reaches_worker_threads():
    token = CancellationToken()
    token.cancel()
    with use_token(token), pytest.raises(OperationCancelled):
        map_in_threads(lambda _: check_cancellation(), range(4), max_workers=2)
