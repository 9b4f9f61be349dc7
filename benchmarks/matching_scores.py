"""Score matched routes against true ones, by the length of line that they share."""

import runpy
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from paths import SCORER_SCRIPT

from irl_core.matching.results import Matches
from irl_core.matching.u_turns import build_piece_lines, compute_step_extents
from irl_core.network.network import Network
from irl_core.utils.arrays import Floats


@cache
def load_scorer() -> dict[str, Any]:
    """Return the globals of the scorer script, which is not an importable module."""
    return runpy.run_path(str(SCORER_SCRIPT))


def compute_mean_f1(true_lines: Sequence[Any], matched_lines: Sequence[Sequence[Any]]) -> float:
    """Return the mean over trips of the F1 score by length, in percent.

    Args:
        true_lines: For each trip, its route as lon, lat rows.
        matched_lines: For each trip, one such line for each matched piece.
    """
    scorer = load_scorer()
    scores = []
    for true_line, pieces in zip(true_lines, matched_lines, strict=True):
        metres_per_degree = scorer["scale_at"](true_line[0][1])
        expected = [true_line * metres_per_degree]
        actual = [piece * metres_per_degree for piece in pieces if len(piece)]
        recall = scorer["covered"](expected, actual)
        precision = scorer["covered"](actual, expected)
        scores.append(2 * recall * precision / max(recall + precision, 1e-9))
    return 100 * float(np.mean(scores))


def build_matched_lines(network: Network, matches: Matches) -> list[list[Floats]]:
    """Return, for each trip, the lon, lat rows of each of its pieces."""
    segments = network.turns.state_segment[matches.states]
    extents = compute_step_extents(network, matches)
    point_offsets, points = build_piece_lines(network, matches.state_offsets, segments, extents)
    lines = np.split(points, point_offsets[1:-1])
    return [lines[start:stop] for start, stop in pairwise(matches.piece_offsets)]
