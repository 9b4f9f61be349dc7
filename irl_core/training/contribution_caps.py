"""The privacy filter's cap on each contributor's records in a group, by hashing in linear time."""

from typing import NamedTuple

import numpy as np

from irl_core.utils.arrays import Array, Floats, Indices, Ints
from irl_core.utils.executor import Partitioned
from irl_core.utils.jit import compile_kernel

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio


class _Ranking(NamedTuple):
    """The highest record counts of each group's contributors. Those of partitions can be merged."""

    groups: Ints  # distinct
    top_counts: Indices  # shape (2 * groups, rank): a row for negative labels, and one for others


class _Contributions(NamedTuple):
    """One partition's record counts, for each pair of a group and a contributor."""

    record_pair: Indices
    pair_group: Ints  # an index into `ranking.groups`
    record_counts: Ints
    ranking: _Ranking


def compute_capped_weights(
    groups: Partitioned[Array], contributors: Partitioned[Ints], rank: int
) -> Partitioned[Floats]:
    """Return `PrivacyFilter.compute_weights`, shape (records,) in each partition.

    Args:
        groups: (records,) Integers. Equal values form a group, in whichever partition.
        contributors: (records,) Dense labels, none of which occurs in two partitions. Negative and
            other labels are ranked separately.
        rank: The one-based rank of the contributor whose record count is its group's cap.
    """
    contributions = groups.map(_count_contributions, contributors, rank)
    caps = contributions.map(lambda partition: partition.ranking).reduce(_compute_caps)
    return contributions.map(_apply_caps, caps.scatter_items(groups.partition_count))


def _count_contributions(groups: Array, contributors: Ints, rank: int) -> _Contributions:
    record_group, group_records = _number_keys(np.array(groups, np.int64))
    min_label = int(contributors.min(initial=0))
    label_count = int(contributors.max(initial=0)) - min_label + 1
    pair_keys = record_group.astype(np.int64) * label_count + (contributors - min_label)
    record_pair, pair_records = _number_keys(pair_keys)
    record_counts = np.bincount(record_pair)
    pair_group = record_group[pair_records].astype(np.int64)
    top_counts = np.zeros((2 * len(group_records), rank), np.int32)
    _insert_top_counts(
        top_counts, 2 * pair_group + (contributors[pair_records] >= 0), record_counts
    )
    ranking = _Ranking(groups[group_records].astype(np.int64), top_counts)
    return _Contributions(record_pair, pair_group, record_counts, ranking)


def _compute_caps(rankings: list[_Ranking]) -> list[Indices]:
    """Return the cap of each of each ranking's groups, over the contributors of all rankings."""
    top_counts = rankings[0].top_counts
    if len(rankings) > 1:
        groups, first_indices = _number_keys(np.concatenate([item.groups for item in rankings]))
        rows = np.column_stack([2 * groups, 2 * groups + 1]).ravel().astype(np.int64)
        top_counts = np.zeros((2 * len(first_indices), top_counts.shape[1]), np.int32)
        for counts in np.concatenate([item.top_counts for item in rankings]).T:
            _insert_top_counts(top_counts, rows, counts.astype(np.int64))
        top_counts = top_counts[rows]
    caps = np.maximum(top_counts[::2, -1], top_counts[1::2, -1])
    return np.split(caps, np.cumsum([len(item.groups) for item in rankings[:-1]], dtype=int))


def _apply_caps(contributions: _Contributions, caps: Indices) -> Floats:
    pair_weights = np.minimum(caps[contributions.pair_group] / contributions.record_counts, 1)
    return np.asarray(pair_weights[contributions.record_pair])


@compile_kernel
def _number_keys(keys: Ints) -> tuple[Indices, Indices]:
    """Return a dense index for each key, and each index's first position in `keys`.

    It uses a hash table with Fibonacci hashing and linear probing, which is at most half full.
    """
    bit_count = 1
    while 1 << bit_count < 2 * len(keys):
        bit_count += 1
    slot_positions = np.full(1 << bit_count, -1, np.int32)
    indices = np.empty(len(keys), np.int32)
    first_positions = np.empty(len(keys), np.int32)
    distinct_count = 0
    for position in range(len(keys)):
        slot = np.int64(np.uint64(keys[position]) * _HASH_MULTIPLIER >> np.uint64(64 - bit_count))
        while slot_positions[slot] >= 0 and keys[slot_positions[slot]] != keys[position]:
            slot = (slot + 1) & (len(slot_positions) - 1)
        if slot_positions[slot] < 0:
            slot_positions[slot] = position
            indices[position] = distinct_count
            first_positions[distinct_count] = position
            distinct_count += 1
        else:
            indices[position] = indices[slot_positions[slot]]
    return indices, first_positions[:distinct_count]


@compile_kernel
def _insert_top_counts(top_counts: Indices, rows: Ints, counts: Ints) -> None:
    """Insertion sort of each of `counts` into its row of `top_counts`, which keeps the largest."""
    for i in range(len(rows)):
        count = counts[i]
        for column in range(top_counts.shape[1]):
            previous_count = top_counts[rows[i], column]
            top_counts[rows[i], column] = max(previous_count, count)
            count = min(previous_count, count)
