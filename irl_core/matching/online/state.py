"""The state of vehicles between updates. Its size does not depend on the length of their trips.

A vehicle's fixes are split at a checkpoint. Those before it are committed: only the beam at the
checkpoint remains of them, with a summary of each hypothesis's route. Those after it are pending,
and each update decodes them again, since later fixes may merge with them or show them as outliers.
"""

from typing import NamedTuple

import numpy as np

from irl_core.matching.observations import OBSERVATION_DTYPE
from irl_core.matching.results import MAX_CURRENT_POSITIONS, POSITION_DTYPE
from irl_core.utils.arrays import Array

MIN_PENDING_FIXES = 6  # more than a run of outliers, and enough for a first estimate of the noise
MAX_PENDING_FIXES = 10
MAX_SAVED_HYPOTHESES = 4
MAX_RECENT_STEPS = 48
COMPONENT_COUNT = 2  # of the route model; a model with one component repeats it

HEADER_DTYPE = np.dtype(
    [
        ("start_time", "f8"),  # of the trip's first fix, or NaN
        ("residual_total_m", "f8"),  # `noise.sum_residuals` of the committed fixes
        ("residual_count", "f8"),
        ("skip_all_cost", "f8"),  # of skipping all committed fixes, on the scale of `beam_cost`
        # log Z from the first route's origin to its last state, under the costs that it summed
        ("log_partitions", "f8", COMPONENT_COUNT),
        ("cost_checksum", "i8"),  # identifies those costs
        ("period_index", "i4"),  # of the departure, in the tables of `RouteMeasures`
        ("hour_index", "i4"),
        ("pending_count", "i8"),
        ("beam_size", "i8"),
        ("has_checkpoint", "?"),
    ],
    align=True,
)
PENDING_FIX_DTYPE = np.dtype([(name, "f8") for name in ("x", "y", "time", "accuracy", "heading")])
# A hypothesis, and the route to it. Sums count the whole of the first and the last segment.
ROUTE_DTYPE = np.dtype(
    [
        ("beam_cost", "f8"),
        ("offset_m", "f8"),  # in the last step's segment
        ("origin_x", "f8"),  # of the first matched observation
        ("origin_y", "f8"),
        ("origin_offset_m", "f8"),
        ("max_distance_m", "f8"),  # of any matched observation from the first
        ("driven_m", "f8"),
        ("free_flow_s", "f8"),  # at the speed limits
        ("driving_s", "f8"),  # at the learned segment times
        ("costs", "f8", COMPONENT_COUNT),  # of all turns
        ("piece_costs", "f8", COMPONENT_COUNT),  # of the last piece's turns
        # Bridges, less the undriven parts of segments at breaks and at U-turns in mid-block
        ("length_correction_m", "f8"),
        ("cost_correction", "f8"),  # of the main component
        ("entry_seconds", "f8", MAX_RECENT_STEPS),  # since `start_time`, or NaN
        ("states", "i4", MAX_RECENT_STEPS),  # of the most recent steps, oldest first
        ("step_count", "i4"),
        ("period_index", "i4"),  # as in the header, while the route is extended
        ("hour_index", "i4"),
        ("origin_state", "i4"),
        ("piece_state", "i4"),  # the first state of the last piece
        # The directions of the first and the last segment, in degrees, to find them on a new map
        ("origin_bearing", "i4"),
        ("bearing", "i4"),
        ("has_gap", "?"),  # a break that cannot be bridged
        ("has_closed_step", "?"),
        ("has_skipped", "?"),  # its observation is earlier than the checkpoint's
    ],
    align=True,
)
OUTCOME_DTYPE = np.dtype(
    [
        ("matched_x", "f8"),  # of the last matched observation
        ("matched_y", "f8"),
        ("last_status", "i8"),  # the `Status` of the last fix
        ("ignored_count", "i8"),  # of new fixes that were late or repeated
    ]
)


class Tracks(NamedTuple):
    """A row for each vehicle. Unused elements are zero.

    Attributes:
        headers: `HEADER_DTYPE`, shape (vehicles,).
        pending_fixes: `PENDING_FIX_DTYPE`, shape (vehicles, MAX_PENDING_FIXES).
        routes: The beam, as `ROUTE_DTYPE`, shape (vehicles, MAX_SAVED_HYPOTHESES).
        observations: `OBSERVATION_DTYPE`, shape (vehicles, MAX_SAVED_HYPOTHESES + 1). The last is
            the checkpoint's. The others belong to the `routes` that have skipped it.
    """

    headers: Array
    pending_fixes: Array
    routes: Array
    observations: Array

    @classmethod
    def allocate(cls, vehicle_count: int) -> Tracks:
        """Return the states of trips that have no fix yet."""
        return cls(
            np.zeros(vehicle_count, HEADER_DTYPE),
            np.zeros((vehicle_count, MAX_PENDING_FIXES), PENDING_FIX_DTYPE),
            np.zeros((vehicle_count, MAX_SAVED_HYPOTHESES), ROUTE_DTYPE),
            np.zeros((vehicle_count, MAX_SAVED_HYPOTHESES + 1), OBSERVATION_DTYPE),
        )

    def get_recent_fixes(self, age: int = 0) -> Array:
        """Return each vehicle's fix `age` before its last, or its oldest pending one."""
        indices = np.maximum(self.headers["pending_count"] - 1 - age, 0)
        return np.asarray(self.pending_fixes[np.arange(len(indices)), indices])


class CurrentMatches(NamedTuple):
    """The match of each vehicle's whole trip so far.

    Attributes:
        routes: The best route as `ROUTE_DTYPE`, shape (vehicles,). It has no steps if no fix is
            near a road.
        positions: As `Matches.current`.
        outcomes: `OUTCOME_DTYPE`, shape (vehicles,).
    """

    routes: Array
    positions: Array
    outcomes: Array

    @classmethod
    def allocate(cls, vehicle_count: int) -> CurrentMatches:
        """Return matches without steps."""
        return cls(
            np.zeros(vehicle_count, ROUTE_DTYPE),
            np.zeros((vehicle_count, MAX_CURRENT_POSITIONS), POSITION_DTYPE),
            np.zeros(vehicle_count, OUTCOME_DTYPE),
        )


def take_rows[Table: (Tracks, CurrentMatches)](table: Table, indices: Array) -> Table:
    """Return a copy of the rows `indices` of each array of `table`."""
    return type(table)(*(array.take(indices, axis=0) for array in table))


def put_rows[Table: (Tracks, CurrentMatches)](table: Table, indices: Array, rows: Table) -> None:
    """Overwrite the rows `indices` of each array of `table`."""
    for array, values in zip(table, rows, strict=True):
        array[indices] = values


def get_last_states(routes: Array) -> Array:
    """Return the state of the last step of each of `routes`, shape (routes,)."""
    return np.asarray(routes["states"][np.arange(len(routes)), routes["step_count"] - 1])
