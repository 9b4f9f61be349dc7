"""The text form of a vehicle's state.

A token is the format version, the CRC-32 of the rest in hexadecimal, and a fixed-size record,
deflated and in URL-safe Base64. The checksum only detects accidents. Anyone can write a token, so
every field has a range, within which the kernels are safe.
"""

import base64
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from irl_core.errors import InputError
from irl_core.matching.online.state import (
    MAX_PENDING_FIXES,
    MAX_RECENT_STEPS,
    MAX_SAVED_HYPOTHESES,
    Tracks,
)
from irl_core.network.projection import LocalProjection
from irl_core.utils.arrays import Array, Bools

TOKEN_VERSION = "1"  # change it with any change to `_FIELDS`, or to the arrays' shapes
MAX_TOKEN_LENGTH = 4096  # more than a record takes if it does not compress at all
MAX_COORDINATE_M = 1e9

_VERSION_PREFIX = f"v{TOKEN_VERSION}."
_CHECKSUM_LENGTH = 8
_WINDOW_BITS = -11  # raw deflate, with a window that holds most of a record
_MEMORY_LEVEL = 2  # small hash tables are quick to initialise
_ADVICE = "send the `state` of the vehicle's last reply unchanged, or none to start a new trip"
_DAMAGED_MESSAGE = f"state: damaged; {_ADVICE}"


class _Encoding(NamedTuple):
    """How a value is stored, and its valid range."""

    dtype: str
    minimum: float
    maximum: float
    allows_nan: bool = False


_COORDINATE = _Encoding("<f4", -MAX_COORDINATE_M, MAX_COORDINATE_M)
_TIME = _Encoding("<f8", -3e9, 1e11, allows_nan=True)  # the years 1875 to 5138
_SIGNED = _Encoding("<f4", -1e9, 1e9)
_UNSIGNED = _Encoding("<f4", 0, 1e9)
_OPTIONAL = _Encoding("<f4", -1e9, 1e9, allows_nan=True)
_KEY = _Encoding("<i4", -(2**31), 2**31 - 1)
_BEARING = _Encoding("<i2", 0, 360)
_FLAG = _Encoding("u1", 0, 1)

# The stored fields of each array of `Tracks`.
_FIELDS = {
    "headers": {
        "start_time": _TIME,
        "residual_total_m": _UNSIGNED,
        "residual_count": _UNSIGNED,
        "skip_all_cost": _SIGNED,
        "log_partitions": _OPTIONAL,
        "cost_checksum": _Encoding("<u4", 0, 2**32 - 1),
        "pending_count": _Encoding("u1", 1, MAX_PENDING_FIXES),
        "beam_size": _Encoding("u1", 0, MAX_SAVED_HYPOTHESES),
        "has_checkpoint": _FLAG,
    },
    "pending_fixes": {
        "x": _COORDINATE,
        "y": _COORDINATE,
        "time": _TIME,
        "accuracy": _Encoding("<f4", 0, 1e6, allows_nan=True),
        "heading": _Encoding("<f4", -360, 360, allows_nan=True),
    },
    "observations": {
        "x": _COORDINATE,
        "y": _COORDINATE,
        "noise_m": _UNSIGNED,
        "start_time": _TIME,
        "end_time": _TIME,
        "trace_distance_m": _SIGNED,
        "off_road_distance_m": _SIGNED,
        "has_candidates": _FLAG,
    },
    "routes": {
        "beam_cost": _SIGNED,
        "offset_m": _UNSIGNED,
        "origin_x": _COORDINATE,
        "origin_y": _COORDINATE,
        "origin_offset_m": _UNSIGNED,
        "max_distance_m": _UNSIGNED,
        "driven_m": _UNSIGNED,
        "free_flow_s": _UNSIGNED,
        "driving_s": _UNSIGNED,
        "costs": _SIGNED,
        "piece_costs": _SIGNED,
        "length_correction_m": _SIGNED,
        "cost_correction": _SIGNED,
        "entry_seconds": _OPTIONAL,
        "states": _KEY,
        "step_count": _Encoding("u1", 0, MAX_RECENT_STEPS),
        "origin_state": _KEY,
        "piece_state": _KEY,
        "origin_bearing": _BEARING,
        "bearing": _BEARING,
        "has_gap": _FLAG,
        "has_closed_step": _FLAG,
        "has_skipped": _FLAG,
    },
}
_CENTRE_LIMITS = np.array([90, 180])


def _build_record_dtype() -> np.dtype:
    """Return the layout of a record: the projection's centre, then each field's elements."""
    template = Tracks.allocate(1)
    columns: list[tuple[str, str, tuple[int, ...]]] = [("centre", "<f4", (2,))]
    for array_name, encodings in _FIELDS.items():
        for name, encoding in encodings.items():
            shape = getattr(template, array_name)[name].shape[1:]
            columns.append((f"{array_name}.{name}", encoding.dtype, shape))
    return np.dtype(columns)


_RECORD_DTYPE = _build_record_dtype()


class DecodedTokens(NamedTuple):
    """A row for each token. That of a missing or invalid token has no fix."""

    tracks: Tracks  # with the keys of states, and not their indices
    centres: Array  # lat and lon of the centre of each row's projection, as float32
    errors: dict[int, InputError]  # by row


def encode_tokens(tracks: Tracks, projection: LocalProjection) -> list[str]:
    """Return a token for each row of `tracks`, which must hold the keys of states."""
    records = np.zeros(len(tracks.headers), _RECORD_DTYPE)
    records["centre"] = projection.lat, projection.lon
    for array_name, encodings in _FIELDS.items():
        array = getattr(tracks, array_name)
        for name, encoding in encodings.items():
            values = array[name]
            if values.dtype.kind == "f":
                values = np.minimum(np.maximum(values, encoding.minimum), encoding.maximum)
            records[f"{array_name}.{name}"] = values
    rows = records.view(np.uint8).reshape(len(records), _RECORD_DTYPE.itemsize)
    return [pack_record(row.tobytes()) for row in rows]


def pack_record(record: bytes) -> str:
    """Return the token that holds the bytes `record`."""
    compressor = zlib.compressobj(wbits=_WINDOW_BITS, memLevel=_MEMORY_LEVEL)
    body = base64.urlsafe_b64encode(compressor.compress(record) + compressor.flush()).rstrip(b"=")
    return f"{_VERSION_PREFIX}{zlib.crc32(body):08x}{body.decode()}"


def unpack_record(token: str) -> bytes:
    """Return the bytes of the record in `token`. Raises InputError if it holds none."""
    if not token.startswith(_VERSION_PREFIX):
        raise InputError(f"state: not in the format of this release of routecast; {_ADVICE}")
    if len(token) > MAX_TOKEN_LENGTH or not token.isascii():
        raise InputError(_DAMAGED_MESSAGE)
    text = token.removeprefix(_VERSION_PREFIX)
    body = text[_CHECKSUM_LENGTH:].encode()
    if text[:_CHECKSUM_LENGTH] != f"{zlib.crc32(body):08x}":
        raise InputError(_DAMAGED_MESSAGE)
    try:
        deflated = base64.urlsafe_b64decode(body + b"==")
        record = zlib.decompressobj(_WINDOW_BITS).decompress(deflated, _RECORD_DTYPE.itemsize + 1)
    except ValueError, zlib.error:
        raise InputError(_DAMAGED_MESSAGE) from None
    if len(record) != _RECORD_DTYPE.itemsize:
        raise InputError(_DAMAGED_MESSAGE)
    return record


def decode_tokens(tokens: Sequence[str | None]) -> DecodedTokens:
    """Return the states in `tokens`, and the errors of invalid ones. None starts a trip."""
    errors = {}
    buffers = {}
    for row, token in enumerate(tokens):
        if token is not None:
            try:
                buffers[row] = unpack_record(token)
            except InputError as error:
                errors[row] = error
    records = np.frombuffer(b"".join(buffers.values()), _RECORD_DTYPE)
    rows = np.array(list(buffers), np.int64)
    with np.errstate(invalid="ignore"):  # a signalling NaN
        is_valid = _validate_records(records)
        errors |= {row: InputError(_DAMAGED_MESSAGE) for row in rows[~is_valid].tolist()}
        records = records[is_valid]
        rows = rows[is_valid]
        tracks = Tracks.allocate(len(tokens))
        for array_name, encodings in _FIELDS.items():
            array = getattr(tracks, array_name)
            for name in encodings:
                array[name][rows] = records[f"{array_name}.{name}"]
    centres = np.full((len(tokens), 2), math.nan, np.float32)
    centres[rows] = records["centre"]
    return DecodedTokens(tracks, centres, errors)


def _validate_records(records: Array) -> Bools:
    """Return whether each record's fields are within their ranges, and its counts consistent."""
    is_valid: Bools = (np.abs(records["centre"]) <= _CENTRE_LIMITS).all(axis=1)
    for array_name, encodings in _FIELDS.items():
        for name, encoding in encodings.items():
            values = records[f"{array_name}.{name}"]
            if encoding.allows_nan:
                is_in_range = ~((values < encoding.minimum) | (values > encoding.maximum))
            else:
                is_in_range = (values >= encoding.minimum) & (values <= encoding.maximum)
            if not is_in_range.all():
                is_valid &= is_in_range.reshape(len(records), -1).all(axis=1)
    beam_sizes = records["headers.beam_size"]
    is_used = np.arange(MAX_SAVED_HYPOTHESES) < beam_sizes[:, None]
    is_valid &= ((records["routes.step_count"] > 0) == is_used).all(axis=1)
    is_valid &= (beam_sizes == 0) | (records["headers.has_checkpoint"] == 1)
    return is_valid
