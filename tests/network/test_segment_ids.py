"""Compiled formatting and search of segment ids, against f-strings."""

import numpy as np

from irl_core.network.segment_ids import find_ids, format_ids


def test_ids_round_trip():
    rng = np.random.default_rng(0)
    numbers = [-(10**18) + 1, -10, -1, 0, 9, 10, 4_000_000_000, 10**18 - 1]
    rows = np.column_stack([rng.choice(numbers, (300, 3)), rng.choice([1, 2, 10, 9999], 300)])
    rows = np.unique(rows, axis=0)
    columns = (*rows.T[:3].copy(), rows[:, 3].astype(np.int32))
    expected = [":".join(map(str, row if row[3] > 1 else row[:3])) for row in rows.tolist()]
    segments = rng.permutation(len(rows))

    ids = format_ids(columns, segments)
    assert ids == [expected[segment] for segment in segments]
    assert find_ids(columns, ids).tolist() == segments.tolist()
    assert format_ids(columns, segments[:0]) == []
    unknown_ids = ["", "1:2", "0:0:0:0", "5:0:0", "0:0:5", "0:0:0:3", "9" * 19 + ":0:0"]
    assert find_ids(columns, unknown_ids).tolist() == [-1] * len(unknown_ids)
