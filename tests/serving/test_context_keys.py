from dataclasses import replace

import pytest

from routecast.serving.context_keys import find_ignored_keys
from routecast.serving.requests import Context


@pytest.mark.parametrize(
    ("allow_driver_ids", "expected"), [(True, ["shift"]), (False, ["driver", "shift"])]
)
def test_trained_columns_are_not_ignored(town_model, allow_driver_ids, expected):
    settings = town_model.metadata.settings.model_copy(
        update={"context_columns": ["Weather", "river"], "driver_history": True}
    )
    metadata = town_model.metadata.model_copy(update={"settings": settings})
    model = replace(town_model, metadata=metadata)
    # `river` resembles `driver`, but is a trained column.
    context = Context(driver="ana", weather="rain", river="high", shift="b")
    assert find_ignored_keys(model, context, allow_driver_ids=allow_driver_ids) == expected
