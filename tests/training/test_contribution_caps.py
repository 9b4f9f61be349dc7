"""The hashed caps against counting in Python."""

from collections import Counter

import numpy as np
import pytest

from irl_core.training.contribution_caps import compute_capped_weights
from irl_core.utils.executor import LOCAL_EXECUTOR, Partitioned


@pytest.mark.parametrize("partition_count", [1, 4])
@pytest.mark.parametrize("record_count", [1, 2, 7, 64, 1500])
def test_weights_equal_those_from_counting_each_group(record_count, partition_count):
    rng = np.random.default_rng(record_count)
    group_keys = rng.integers(-(2**63), 2**63, record_count // 12 + 1)
    groups = rng.choice(group_keys, record_count)
    contributors = rng.integers(-4, 5, record_count)
    counts = Counter(zip(groups.tolist(), contributors.tolist(), strict=True))

    def find_cap(group):
        with_id = sorted((counts[group, label] for label in range(5)), reverse=True)
        without_id = sorted((counts[group, label] for label in range(-4, 0)), reverse=True)
        return max(with_id[2], without_id[2])

    expected = [
        min(find_cap(group) / counts[group, label], 1)
        for group, label in zip(groups.tolist(), contributors.tolist(), strict=True)
    ]
    masks = [contributors % partition_count == index for index in range(partition_count)]

    def partition_values(values):
        return Partitioned([LOCAL_EXECUTOR.store_value(values[mask]) for mask in masks])

    weights = compute_capped_weights(partition_values(groups), partition_values(contributors), 3)
    np.testing.assert_equal(weights.fetch(), partition_values(np.array(expected)).fetch())
