"""The rounding that makes sums independent of the partitions."""

import numpy as np

from irl_core.training.reproducible_sums import round_counts, round_loss, round_terms


def test_sums_of_rounded_terms_do_not_depend_on_their_order():
    rng = np.random.default_rng(0)
    values = rng.exponential(100, 10_000)
    terms = round_terms(values)
    assert len({rng.permutation(terms).cumsum()[-1] for _ in range(10)}) == 1
    np.testing.assert_allclose(terms, values, rtol=0, atol=2.0**-19)


def test_rounding_removes_a_solvers_error_and_little_else():
    rng = np.random.default_rng(0)
    counts = np.append(0, 10 ** rng.uniform(-9, 6, 100_000))
    perturbed = counts * (1 + rng.normal(0, 1e-12, len(counts)))
    np.testing.assert_array_equal(round_counts(perturbed), round_counts(counts))
    np.testing.assert_allclose(round_counts(counts), counts, rtol=2.0**-14, atol=2.0**-23)
    assert round_counts(counts)[0] == 0
    assert round_loss(-1234.5 * (1 + 1e-13)) == -1234.5
