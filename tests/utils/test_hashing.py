import numpy as np

from irl_core.utils.hashing import compute_digest, find_keys, hash_rows, hash_text


def test_hashes_equal_those_in_format_1_stores():
    assert hash_text("") == 0
    assert hash_text("Praça 7") == 2021768521876389276
    assert compute_digest("a", 1) == "391d545b6971354e834fd411"
    assert hash_rows(np.array([0, -5]), 3).tolist() == [4938936173880954260, -7893448312090214313]


def test_find_keys_returns_indices_and_marks_absent_keys():
    indices = find_keys(np.array([30, -10, 20]), np.array([20, 99, -10, -99, 30, 25]))
    assert indices.tolist() == [2, -1, 1, -1, 0, -1]
