"""The matcher's output. A piece is a sub-matching: one connected part of a trip's route."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from irl_core.utils.arrays import Array, Indices, Ints, compute_offsets


class Status(IntEnum):
    """The outcome for a fix. The lower-case names are public values."""

    MATCHED = 0
    WILD = 1  # an outlier: no vehicle could get there and back in the elapsed time
    NO_ROAD = 2  # no road is within the search radius
    OFF_ROUTE = 3  # it has candidates, but none is consistent with the other fixes


class BreakReason(IntEnum):
    """Why a piece does not continue the previous one. The lower-case names are public values."""

    START = 0  # it is the trip's first piece
    GAP = 1  # the interval between two fixes is too long to infer a route
    NO_ROUTE = 2  # no legal route fits, as when driving against a one-way or off the map


FIX_DTYPE = np.dtype(
    [
        ("status", "i4"),
        ("step", "i4"),  # the index of its state among its trip's states, or -1
        ("offset_m", "f8"),  # the offset of the matched point in that segment, in metres
        ("distance", "f8"),  # from the fix to the matched point, in metres
    ]
)
PIECE_DTYPE = np.dtype(
    [
        ("break_reason", "i4"),  # a BreakReason
        ("steps", "i4"),  # the number of its states
        ("first_fix", "i4"),  # an index among its trip's fixes
        ("last_fix", "i4"),  # inclusive
        ("start", "f8"),  # the offset in its first segment, in metres
        ("end", "f8"),  # the offset in its last segment, in metres
        ("confidence", "f8"),  # from 0 to 1
    ]
)
POSITION_DTYPE = np.dtype(
    [
        ("state", "i8"),  # -1 in an unused record
        ("offset_m", "f8"),  # the offset in the state's segment, in metres
        ("probability", "f8"),
    ]
)
TRIP_DTYPE = np.dtype(
    [
        ("fixes", "i4"),  # the number of its fixes
        ("pieces", "i4"),  # the number of its pieces
        ("noise", "f8"),  # its estimated GPS noise, in metres
    ]
)
MAX_CURRENT_POSITIONS = 4


class Matches(NamedTuple):
    """The matches of a batch of trips. Each piece is a legal walk of the MDP.

    Attributes:
        trips: `TRIP_DTYPE` records, shape (trip_count,).
        fixes: `FIX_DTYPE` records, sorted by trip.
        pieces: `PIECE_DTYPE` records, sorted by trip.
        states: The states of all pieces, concatenated.
        current: `POSITION_DTYPE` records, shape (trip_count, MAX_CURRENT_POSITIONS): the possible
            positions at each trip's last matched fix, the most probable first.
    """

    trips: Array
    fixes: Array
    pieces: Array
    states: Indices
    current: Array

    @property
    def fix_offsets(self) -> Ints:
        """Each trip's range in `fixes`, shape (trip_count + 1,)."""
        return compute_offsets(self.trips["fixes"])

    @property
    def piece_offsets(self) -> Ints:
        """Each trip's range in `pieces`, shape (trip_count + 1,)."""
        return compute_offsets(self.trips["pieces"])

    @property
    def state_offsets(self) -> Ints:
        """Each piece's range in `states`, shape (piece_count + 1,)."""
        return compute_offsets(self.pieces["steps"])

    def get_trip_fixes(self, trip_index: int) -> slice:
        """Return one trip's range in `fixes`."""
        return slice(*self.fix_offsets[trip_index : trip_index + 2])

    def get_trip(self, trip_index: int) -> Matches:
        """Return the matches of one trip, as views."""
        piece_start, piece_stop = self.piece_offsets[trip_index : trip_index + 2]
        state_start, state_stop = self.state_offsets[[piece_start, piece_stop]]
        return Matches(
            self.trips[trip_index : trip_index + 1],
            self.fixes[self.get_trip_fixes(trip_index)],
            self.pieces[piece_start:piece_stop],
            self.states[state_start:state_stop],
            self.current[trip_index : trip_index + 1],
        )

    def compute_fix_steps(self) -> Ints:
        """Return each fix's index in `states`. It is meaningless for an unmatched fix."""
        trip_steps = self.state_offsets[self.piece_offsets[:-1]]
        return np.asarray(trip_steps.repeat(self.trips["fixes"]) + self.fixes["step"])

    def split_pieces(self, steps: Ints) -> Matches:
        """Return a copy in which a piece starts at each of `steps`, indices in `states`.

        The parts of a piece have copies of its record, in which only `steps` is updated.
        """
        state_offsets = self.state_offsets
        part_offsets = np.union1d(state_offsets, steps)
        source_pieces = state_offsets.searchsorted(part_offsets[:-1], "right") - 1
        pieces = self.pieces[source_pieces]
        pieces["steps"] = np.diff(part_offsets)
        trips = self.trips.copy()
        trips["pieces"] = np.diff(source_pieces.searchsorted(self.piece_offsets))
        return self._replace(trips=trips, pieces=pieces)

    @classmethod
    def concatenate(cls, batches: list[Matches]) -> Matches:
        """Return the matches of all `batches`, in order."""
        return cls._make(map(np.concatenate, zip(*batches, strict=True)))
