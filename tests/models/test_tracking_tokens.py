"""The text form of a vehicle's state."""

import base64
import zlib

import numpy as np
import pytest

from irl_core.matching.online.state import Tracks
from irl_core.models.tracking import tokens
from irl_core.models.tracking.map_keys import MapKeys
from irl_core.models.tracking.tokens import (
    MAX_TOKEN_LENGTH,
    decode_tokens,
    encode_tokens,
    pack_record,
    unpack_record,
)
from tests.support.drawing import PROJECTION


def build_tracks():
    tracks = Tracks.allocate(1)
    tracks.headers["start_time"] = 1_704_196_800.125
    tracks.headers["pending_count"] = tracks.headers["beam_size"] = 1
    tracks.headers["has_checkpoint"] = True
    tracks.pending_fixes[0, 0] = 10.5, -20.25, np.nan, 5.0, np.nan
    tracks.routes["step_count"][0, 0] = 2
    tracks.routes["states"][0, 0, :2] = -(2**31), 2**31 - 1
    tracks.routes["costs"][0, 0] = 1.5, -2.5
    return tracks


def test_a_token_holds_its_tracks():
    tracks = build_tracks()
    decoded = decode_tokens([None, *encode_tokens(tracks, PROJECTION)])
    assert not decoded.errors
    assert decoded.tracks.headers["pending_count"].tolist() == [0, 1]
    for array, expected in zip(decoded.tracks, tracks, strict=True):
        for name in array.dtype.names:
            np.testing.assert_array_equal(array[name][1], expected[name][0])


def test_the_layout_changes_only_with_the_version():
    layout = repr(tokens._RECORD_DTYPE.descr).encode()
    assert (tokens.TOKEN_VERSION, zlib.crc32(layout)) == ("1", 41667603)


def test_an_incompressible_record_is_within_the_length_limit():
    record = np.random.default_rng(0).bytes(tokens._RECORD_DTYPE.itemsize)
    token = pack_record(record)
    assert len(token) <= MAX_TOKEN_LENGTH
    assert unpack_record(token) == record


def test_any_changed_or_missing_character_is_detected():
    [token] = encode_tokens(build_tracks(), PROJECTION)
    damaged = [token[:index] for index in range(len(token))]
    for index, character in enumerate(token):
        replacement = "B" if character == "A" else "A"
        damaged.append(token[:index] + replacement + token[index + 1 :])
    damaged += [token + "A", token + "é", token + "A" * MAX_TOKEN_LENGTH]
    assert len(decode_tokens(damaged).errors) == len(damaged)


@pytest.mark.parametrize(
    "deflated", [b"", b"\xff" * 9, zlib.compress(bytes(10**6), wbits=-11)], ids=len
)
def test_a_valid_checksum_does_not_make_a_token_valid(deflated):
    body = base64.urlsafe_b64encode(deflated)
    [error] = decode_tokens([f"v1.{zlib.crc32(body):08x}{body.decode()}"]).errors.values()
    assert "damaged" in str(error)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("headers.pending_count", 0),
        ("headers.pending_count", 11),
        ("headers.beam_size", 2),
        ("headers.has_checkpoint", 0),
        ("headers.start_time", 1e300),
        ("routes.step_count", 49),
        ("routes.beam_cost", np.nan),
        ("pending_fixes.x", np.inf),
        ("centre", 200),
    ],
)
def test_a_field_out_of_range_fails_only_its_token(name, value):
    [token] = encode_tokens(build_tracks(), PROJECTION)
    record = np.frombuffer(unpack_record(token), tokens._RECORD_DTYPE).copy()
    record[name] = value
    decoded = decode_tokens([pack_record(record.tobytes()), token])
    assert list(decoded.errors) == [0]
    assert decoded.tracks.headers["beam_size"].tolist() == [0, 1]


def test_states_whose_hashes_collide_get_distinct_keys(town, monkeypatch):
    monkeypatch.setattr("irl_core.models.tracking.map_keys.hash_rows", lambda keys, _: keys >> 50)
    keys = MapKeys(town)
    states = np.arange(town.state_count)
    tracks = Tracks.allocate(len(states))
    tracks.routes["step_count"][:, 0] = 1
    tracks.routes["states"][:, 0, 0] = states
    exported = keys.export_tracks(tracks)
    keys.import_tracks(exported, np.full((len(states), 2), np.nan))
    assert exported.routes["states"][:, 0, 0].tolist() == states.tolist()
