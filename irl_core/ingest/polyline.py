"""A vectorised decoder for Google's encoded polyline format.

A polyline is a sequence of (latitude, longitude) deltas. Each delta is a zigzag-encoded integer,
written in groups of five bits, least significant first. Each character is 63 plus one group plus
a continuation bit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from irl_core.errors import InputError
from irl_core.ingest.coordinate_diagnosis import diagnose_coordinates
from irl_core.utils.arrays import Bools, Floats, Ints, compute_offsets, compute_row_indices

_ASCII_OFFSET = 63
_GROUP_BITS = 5
_CONTINUATION_BIT = 1 << _GROUP_BITS
_MAX_GROUP_COUNT = 7  # in one delta: 360 degrees at precision 7


class DecodedPolylines(NamedTuple):
    """Polyline `i` has the points `offsets[i]:offsets[i + 1]`; an invalid polyline has none."""

    offsets: Ints
    lat: Floats
    lon: Floats
    is_valid: Bools


def decode_polyline(text: str, precision: int) -> tuple[Floats, Floats]:
    """Return the latitudes and longitudes of one polyline, in degrees.

    Raises:
        InputError: `text` is malformed, or decodes to points outside the range of degrees.
    """
    _, lat, lon, is_valid = decode_polylines([text], precision)
    if not is_valid[0]:
        raise InputError("the polyline is truncated, or holds a character outside '?' to '~'")
    is_outside = (np.abs(lat) > 90) | (np.abs(lon) > 180)
    if is_outside.any():
        diagnosis = diagnose_coordinates(
            lat[is_outside], lon[is_outside], polyline_precision=precision
        )
        raise InputError(
            f"the polyline leaves the range of degrees at precision {precision}: {diagnosis.cause}"
        )
    return lat, lon


def decode_polylines(texts: Sequence[str], precision: int) -> DecodedPolylines:
    """Decode polylines that have `precision` decimal digits. An invalid one affects no other."""
    encoded_texts = [text.encode(errors="surrogatepass") for text in texts]
    code_offsets = compute_offsets(np.fromiter(map(len, encoded_texts), np.int64))
    codes = np.frombuffer(b"".join(encoded_texts), np.uint8) - np.uint8(_ASCII_OFFSET)
    text_of_code = compute_row_indices(code_offsets)
    is_valid = np.ones(len(texts), bool)
    is_valid[text_of_code[codes >= 2 * _CONTINUATION_BIT]] = False

    # A text's last character always ends a delta, so that no delta spans two texts.
    ends_delta = codes < _CONTINUATION_BIT
    last_codes = code_offsets[1:][np.diff(code_offsets) > 0] - 1
    truncated_codes = last_codes[~ends_delta[last_codes]]
    is_valid[text_of_code[truncated_codes]] = False
    ends_delta[last_codes] = True

    delta_offsets = np.append(0, np.flatnonzero(ends_delta) + 1)
    delta_starts = delta_offsets[:-1]
    group_counts = np.diff(delta_offsets)
    text_of_delta = text_of_code[delta_starts]
    delta_counts = np.bincount(text_of_delta, minlength=len(texts))
    is_valid[text_of_delta[group_counts > _MAX_GROUP_COUNT]] = False
    is_valid &= delta_counts % 2 == 0

    group_indices = np.arange(len(codes)) - np.repeat(delta_starts, group_counts)
    shifts = _GROUP_BITS * np.minimum(group_indices, _MAX_GROUP_COUNT)
    groups = (codes % _CONTINUATION_BIT).astype(np.int64)
    zigzag = np.add.reduceat(groups << shifts, delta_starts)
    deltas = (zigzag >> 1) ^ -(zigzag & 1)
    deltas = deltas[is_valid[text_of_delta]].reshape(-1, 2)

    offsets = compute_offsets(np.where(is_valid, delta_counts // 2, 0))
    prefix_sums = np.cumsum(np.vstack([np.zeros((1, 2), np.int64), deltas]), axis=0)
    points = prefix_sums[1:] - prefix_sums[offsets[compute_row_indices(offsets)]]
    scale = 10**precision
    return DecodedPolylines(offsets, points[:, 0] / scale, points[:, 1] / scale, is_valid)
