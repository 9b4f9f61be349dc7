"""The training data: the matched routes of a fleet's trips, without their GPS fixes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from irl_core.network.network import Network
from irl_core.trips.context import TripContext, build_trip_context
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import (
    Array,
    Bools,
    Floats,
    Ints,
    compute_offsets,
    compute_row_indices,
    take_ragged,
)
from irl_core.utils.hashing import find_keys, hash_rows


@dataclass(frozen=True)
class Demonstrations:
    """Trip `i` has the routes `route_offsets[i]:route_offsets[i + 1]`, one per sub-matching.

    The first seven fields and `off_map_end` have one item per trip. Demonstrations are stored, so
    they hold trip ids and driver ids only as hashes.
    """

    fingerprint: Ints  # equal for the same trip, in any file and on any map
    driver: Ints  # a result of `compute_driver_key`
    departure: Floats  # Unix seconds, or NaN
    context: dict[str, list[str]]  # by column
    end_observed: Bools  # the trip's last route ends where the trip did
    gps_noise_m: Floats  # the trip's GPS error, or 0
    duration: Floats  # seconds, or NaN
    route_offsets: Ints
    routes: Routes
    entry_seconds: Floats  # for each step of the routes: seconds since departure, or NaN
    # Shape (trips, 2): the rounded latitude and longitude of an end beyond the map, otherwise NaN.
    # By default no trip has one.
    off_map_end: Floats = field(default_factory=lambda: np.empty((0, 2)))

    def __post_init__(self) -> None:
        if not len(self.off_map_end):
            object.__setattr__(self, "off_map_end", np.full((self.trip_count, 2), np.nan))

    def __sizeof__(self) -> int:
        """Return the bytes of the arrays, by which Dask decides what to move and to spill."""
        values = [*vars(self).values(), *self.routes]
        return sum(value.nbytes for value in values if isinstance(value, np.ndarray))

    @property
    def leaves_map(self) -> Bools:
        """Whether each trip has an `off_map_end`. Such a trip does not have `end_observed`."""
        return np.asarray(np.isfinite(self.off_map_end[:, 0]))

    @property
    def trip_count(self) -> int:
        return len(self.end_observed)

    @property
    def route_trip(self) -> Ints:
        """The index of each route's trip."""
        return compute_row_indices(self.route_offsets)

    @property
    def step_offsets(self) -> Ints:
        """Trip `i` has the route steps `step_offsets[i]:step_offsets[i + 1]`."""
        return self.routes.offsets[self.route_offsets]

    @cached_property
    def first_segments(self) -> Array:
        """The segment on which each trip starts."""
        return self.routes.segment[self.step_offsets[:-1]]

    @cached_property
    def last_segments(self) -> Array:
        """The segment on which each trip's last route ends."""
        return self.routes.segment[self.step_offsets[1:] - 1]

    def take(self, indices: Array) -> Demonstrations:
        """Return the trips at `indices`, in that order."""
        route_offsets, route_indices = take_ragged(self.route_offsets, indices)
        _, step_indices = take_ragged(self.routes.offsets, route_indices)
        context = {
            name: [values[index] for index in indices.tolist()]
            for name, values in self.context.items()
        }
        return Demonstrations(
            fingerprint=self.fingerprint[indices],
            driver=self.driver[indices],
            departure=self.departure[indices],
            context=context,
            end_observed=self.end_observed[indices],
            gps_noise_m=self.gps_noise_m[indices],
            duration=self.duration[indices],
            route_offsets=route_offsets,
            routes=self.routes.take(route_indices),
            entry_seconds=self.entry_seconds[step_indices],
            off_map_end=self.off_map_end[indices],
        )

    def filter(self, mask: Array) -> Demonstrations:
        """Return the trips for which `mask` is true. If that is all of them, nothing is copied."""
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def drop_interior_steps(self) -> Demonstrations:
        """Return each trip with one route of two steps: its first and its last, without a turn."""
        step_offsets = self.step_offsets
        steps = np.column_stack([step_offsets[:-1], step_offsets[1:] - 1]).ravel()
        offsets = np.arange(self.trip_count + 1)
        routes = Routes(2 * offsets, self.routes.segment[steps], np.full(len(steps), -1, np.int32))
        return replace(
            self, route_offsets=offsets, routes=routes, entry_seconds=self.entry_seconds[steps]
        )

    def shuffle_unique(self, seed: int = 0) -> Demonstrations:
        """Return one trip per fingerprint, in a pseudorandom order that ignores the input's."""
        return self.take(self.compute_shuffle_indices(seed))

    def compute_shuffle_indices(self, seed: int = 0) -> Ints:
        """Return the indices of the trips of `shuffle_unique`."""
        return np.unique(hash_rows(seed, self.fingerprint), return_index=True)[1]

    def build_contexts(self, time_zone: str) -> list[TripContext]:
        """Return each trip's context, with its hour in `time_zone`."""
        rows = zip(
            self.departure.tolist(), self.driver.tolist(), *self.context.values(), strict=True
        )
        return [
            build_trip_context(
                departure, time_zone, dict(zip(self.context, values, strict=True)), driver
            )
            for departure, driver, *values in rows
        ]

    def transfer_to_network(self, old: Network, new: Network) -> Demonstrations:
        """Return the same routes on `new`, by segment id, as `reindex_segments` does."""
        return self.reindex_segments(find_keys(new.segment_keys, old.segment_keys), new)

    def reindex_segments(self, segment_map: Ints, network: Network) -> Demonstrations:
        """Return the routes with each segment `s` replaced by `segment_map[s]` of `network`.

        A route is split where `segment_map` is -1 or `network` lacks the turn. Routes without a
        turn are dropped, and so are trips without a route.
        """
        segments = segment_map[self.routes.segment]
        starts_route = (self.routes.turn < 0) | (np.roll(segments, 1) < 0)
        steps = np.flatnonzero(segments >= 0)
        offsets = np.flatnonzero(np.append(starts_route[steps], True))
        routes = Routes.from_segments_unchecked(network, offsets, segments[steps])

        split_offsets = np.flatnonzero(np.append(routes.turn < 0, True))
        routes_with_turns = np.flatnonzero(np.diff(split_offsets) > 1)
        steps = steps[take_ragged(split_offsets, routes_with_turns)[1]]
        routes = routes._replace(offsets=split_offsets).take(routes_with_turns)

        route_trip = self.step_offsets.searchsorted(steps[routes.offsets[:-1]], "right") - 1
        route_counts = np.bincount(route_trip, minlength=self.trip_count)
        is_retained = np.zeros(len(segments), bool)
        is_retained[steps] = True
        reindexed = replace(
            self,
            end_observed=self.end_observed & is_retained[self.step_offsets[1:] - 1],
            route_offsets=compute_offsets(route_counts),
            routes=routes,
            entry_seconds=self.entry_seconds[steps],
        )
        return reindexed if route_counts.all() else reindexed.filter(route_counts)

    @classmethod
    def create_empty(cls) -> Demonstrations:
        """Return demonstrations without any trip."""
        offsets = np.zeros(1, np.int64)
        return cls(
            fingerprint=np.empty(0, np.int64),
            driver=np.empty(0, np.int64),
            departure=np.empty(0),
            context={},
            end_observed=np.empty(0, bool),
            gps_noise_m=np.empty(0),
            duration=np.empty(0),
            route_offsets=offsets,
            routes=Routes(offsets, np.empty(0, np.int32), np.empty(0, np.int32)),
            entry_seconds=np.empty(0),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Demonstrations]) -> Demonstrations:
        """Return the trips of all `parts`. A context column that a part lacks is blank for it."""
        if not parts:
            return cls.create_empty()

        def concatenate_field(name: str) -> Array:
            return np.concatenate([getattr(part, name) for part in parts])

        column_names = sorted({name for part in parts for name in part.context})
        context: dict[str, list[str]] = {name: [] for name in column_names}
        for part in parts:
            for name, values in context.items():
                values += part.context.get(name) or [""] * part.trip_count
        route_counts = np.concatenate([np.diff(part.route_offsets) for part in parts])
        return cls(
            fingerprint=concatenate_field("fingerprint"),
            driver=concatenate_field("driver"),
            departure=concatenate_field("departure"),
            context=context,
            end_observed=concatenate_field("end_observed"),
            gps_noise_m=concatenate_field("gps_noise_m"),
            duration=concatenate_field("duration"),
            route_offsets=compute_offsets(route_counts),
            routes=Routes.concatenate([part.routes for part in parts]),
            entry_seconds=concatenate_field("entry_seconds"),
            off_map_end=concatenate_field("off_map_end"),
        )
