"""Split a batch of prefixes into chunks that share a route model, and process them on all cores."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import batched

import numpy as np

from irl_core.models.route_choice.mixture import RouteModel
from irl_core.utils.arrays import Array, Ints
from irl_core.utils.cancellation import check_cancellation
from irl_core.utils.threads import map_in_threads


def map_chunks[Result](
    function: Callable[[RouteModel, Ints], Result],
    route_models: Sequence[RouteModel],
    chunk_size: int,
    max_workers: int | None = None,
) -> tuple[list[Result], Array]:
    """Call `function` with a route model and at most `chunk_size` indices of its rows.

    Returns:
        The results, and the index of each row among the concatenated rows of all chunks.
    """
    rows_by_model = defaultdict(list)
    for row, model in enumerate(route_models):
        rows_by_model[id(model)].append(row)
    chunks = [
        np.array(chunk)
        for rows in rows_by_model.values()
        for chunk in batched(rows, chunk_size, strict=False)
    ]

    def process_chunk(rows: Ints) -> Result:
        check_cancellation()
        return function(route_models[rows[0]], rows)

    positions = np.concatenate(chunks).argsort() if chunks else np.empty(0, np.int64)
    return map_in_threads(process_chunk, chunks, max_workers), positions
