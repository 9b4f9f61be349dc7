"""A trained model, as Python programs use it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from irl_core.network.export import add_turn_costs
from irl_core.network.network import Network
from irl_core.utils.arrays import sum_by_group
from irl_core.utils.progress import ProgressCallback, ignore_progress
from routecast.api import pairs, reply_rows, tracking
from routecast.api.arguments import Waypoint, convert_trace, convert_waypoint, convert_waypoints
from routecast.api.results import Reply, Table
from routecast.export.tables import build_segment_table
from routecast.serving import requests
from routecast.serving.closures import ClosureCache, read_closures
from routecast.serving.predictor import Predictor
from routecast.serving.queries.destination import DestinationRequest
from routecast.serving.queries.likelihood import LikelihoodRequest
from routecast.serving.queries.match import MatchRequest
from routecast.serving.queries.matrix import MatrixRequest
from routecast.serving.queries.routes import FlowRequest, RoutesRequest, SamplesRequest
from routecast.serving.requests import validate_request
from routecast.storage.drift import read_drift_history
from routecast.storage.model_store import Store
from routecast.workflows.predict import predict_trips
from routecast.workflows.trip_source import ReadKeywords, open_trips

if TYPE_CHECKING:
    import networkx as nx

    from irl_core.evaluation.report import Split
    from routecast.api.assignment import RoadIds

Context = Mapping[str, Any] | None


class Model:
    """One version of a model. Its queries take the fields of the HTTP paths in docs/http.md.

    A trace is a list of points, a data frame, a Shapely line or an encoded polyline. A query that
    is invalid or has no answer raises `RoutecastError`.
    """

    def __init__(self, store: Store, predictor: Predictor) -> None:
        self.store = store
        self.summary: dict[str, Any] = {}  # set by `train`: what was dropped, with examples
        self._predictor = predictor

    @property
    def version(self) -> str:
        """The version's name in its store, such as "v3"."""
        return self._predictor.version

    @property
    def network(self) -> Network:
        """The road network that the model was trained on."""
        return self._predictor.model.network

    @property
    def record(self) -> dict[str, Any]:
        """The model's map, data, settings, weights and scores, as `/v1/model` gives them."""
        return self._predictor.describe()

    def match(self, trace: Any) -> Reply:
        """Return the route that `trace` took, and the status of each fix."""
        request = validate_request(MatchRequest, {"trace": self._convert_trace(trace)})
        return Reply(
            self._predictor.match(request),
            reply_rows.build_piece_rows,
            network=self.network,
            trace=request.trace,
        )

    def routes(
        self,
        origin: Waypoint,
        destination: Waypoint,
        k: int = 1,
        *,
        max_overlap: float | None = None,
        via: Sequence[Waypoint] = (),
        avoid: Sequence[str] = (),
        context: Context = None,
    ) -> Reply:
        """Return the `k` most probable routes that pass `via` and use no segment in `avoid`.

        With `max_overlap`, they are alternatives: no two share more than that fraction of the
        longer one's length, and each has a `corridor_probability`.
        """
        body = _build_od_body(origin, destination, via, avoid, context)
        body |= {"k": k, "max_overlap": max_overlap}
        request = validate_request(RoutesRequest, body)
        return Reply(
            self._predictor.routes(request), reply_rows.build_route_rows, network=self.network
        )

    def route_pairs(
        self,
        origins: pairs.Waypoints,
        destinations: pairs.Waypoints,
        k: int = 1,
        *,
        avoid: Sequence[str] = (),
        context: Context = None,
    ) -> Table:
        """Return a row for each of the `k` most probable routes of each origin-destination pair.

        Pair `i` goes from `origins[i]` to `destinations[i]`. Each argument is a sequence of
        waypoints, or an array of (lat, lon) rows. A pair without a route has one row of nulls,
        whose `status` is `off_map` or `no_route` instead of `ok`.
        """
        options = {"k": k, "avoid": avoid, "context": context}
        return pairs.route_pairs(self._predictor, origins, destinations, options)

    def samples(
        self,
        origin: Waypoint,
        destination: Waypoint,
        n: int = 10,
        *,
        seed: int | None = None,
        via: Sequence[Waypoint] = (),
        avoid: Sequence[str] = (),
        context: Context = None,
    ) -> Reply:
        """Return `n` independent exact draws from the distribution over routes."""
        body = _build_od_body(origin, destination, via, avoid, context) | {"n": n, "seed": seed}
        request = validate_request(SamplesRequest, body)
        return Reply(
            self._predictor.samples(request), reply_rows.build_route_rows, network=self.network
        )

    def flow(
        self,
        origin: Waypoint,
        destination: Waypoint,
        *,
        via: Sequence[Waypoint] = (),
        avoid: Sequence[str] = (),
        context: Context = None,
    ) -> Reply:
        """Return the expected number of times that one trip drives each segment."""
        body = _build_od_body(origin, destination, via, avoid, context)
        request = validate_request(FlowRequest, body)
        return Reply(
            self._predictor.flow(request), reply_rows.build_flow_rows, network=self.network
        )

    def matrix(
        self,
        origins: Sequence[Waypoint],
        destinations: Sequence[Waypoint],
        *,
        avoid: Sequence[str] = (),
        context: Context = None,
    ) -> Reply:
        """Return the length, duration and logsum from each origin to each destination."""
        body = {
            "origins": convert_waypoints(origins),
            "destinations": convert_waypoints(destinations),
            "avoid": avoid,
            "context": context,
        }
        request = validate_request(MatrixRequest, body)
        return Reply(
            self._predictor.matrix(request), reply_rows.build_matrix_rows, network=self.network
        )

    def likelihood(
        self,
        trace: Any = None,
        *,
        segments: Sequence[str] | None = None,
        nodes: Sequence[int | str] | None = None,
        destination: Waypoint | None = None,
        via: Sequence[Waypoint] = (),
        context: Context = None,
    ) -> Reply:
        """Return the log-probability and detour score of a `trace`, `segments` or OSM `nodes`.

        With a `destination`, the route is the part of a trip that has been driven so far.
        """
        body = {
            "trace": self._convert_trace(trace),
            "segments": segments,
            "nodes": nodes,
            "destination": convert_waypoint(destination),
            "via": convert_waypoints(via),
            "context": context,
            "geometry": True,
        }
        request = validate_request(LikelihoodRequest, body)
        return Reply(
            self._predictor.likelihood(request),
            reply_rows.build_likelihood_rows,
            network=self.network,
            trace=request.trace,
        )

    def destination(
        self,
        trace: Any = None,
        *,
        segments: Sequence[str] | None = None,
        candidates: Sequence[Waypoint] | None = None,
        context: Context = None,
        flow: bool = False,
        region: bool = False,
    ) -> Reply:
        """Return where and when a partial trip will end, on the whole map or among `candidates`."""
        body = {
            "trace": self._convert_trace(trace),
            "segments": segments,
            "candidates": None if candidates is None else convert_waypoints(candidates),
            "context": context,
            "flow": flow,
            "region": region,
        }
        request = validate_request(DestinationRequest, body)

        def compute_region() -> Any:
            region_request = request.model_copy(update={"region": True})
            return self._predictor.destination(region_request).get("region")

        return Reply(
            self._predictor.destination(request),
            reply_rows.build_destination_rows,
            network=self.network,
            trace=request.trace,
            compute_region=compute_region,
        )

    def track(
        self,
        vehicles: Iterable[Mapping[str, Any]],
        horizon_m: float | None = None,
        *,
        geometry: bool = False,
    ) -> Reply:
        """Return the position, destination and next `state` of each of `vehicles`.

        Each is a dict of `id`, its new `points`, and any `state`, `destination` and `context`. One
        that cannot be answered gets an `error` in the reply. See docs/tracking.md.
        """
        return tracking.track_vehicles(self._predictor, vehicles, horizon_m, geometry)

    def example(self, seed: int = 0) -> list[Any]:
        """Return the points of a trip simulated from the model, with `lat`, `lon` and `time`."""
        request = validate_request(requests.ExampleRequest, {"seed": seed})
        return list(self._predictor.example(request)["points"])

    def close(self, closures: Any) -> None:
        """Apply a table of closures and penalties to all later queries. None lifts them."""
        table = None if closures is None else read_closures(closures)
        self._predictor.closure_cache = ClosureCache(self._predictor.model, table)

    def predict(
        self,
        trips: Any,
        *,
        lazy: bool = False,
        progress: ProgressCallback = ignore_progress,
        **reading: Unpack[ReadKeywords],
    ) -> Table:
        """Return a row for each trip, with its likelihood, detour score and destination."""
        source, stats = open_trips(trips, reading)
        tables = predict_trips(self._predictor, source, stats, progress)
        return Table(tables, lambda: {"data": stats.build_summary()}, lazy=lazy)

    def evaluate(
        self,
        trips: Any,
        *,
        split: Split | None = None,
        test_share: float = 0.2,
        seed: int = 0,
        progress: ProgressCallback = ignore_progress,
        **reading: Unpack[ReadKeywords],
    ) -> dict[str, Any]:
        """Return the accuracy of the model and of the baselines on the `trips` it has not seen.

        With a `split`, a model like this one is trained on some of `trips` instead, and scored on
        the remaining `test_share`.
        """
        from routecast.workflows.evaluate import evaluate_store

        source, stats = open_trips(trips, reading)
        scores = evaluate_store(
            self.store,
            self._predictor.model,
            source,
            stats,
            progress,
            split=split,
            test_fraction=test_share,
            seed=seed,
        )
        return {"data": stats.build_summary(), "model_version": self.version} | scores

    def assign(
        self,
        demand: Any,
        *,
        scenario: Any = None,
        select_link: RoadIds = (),
        context: Context = None,
    ) -> tuple[Table, Table]:
        """Load an origin–destination table, and return segment flows and each pair's logsum.

        A `scenario` is a table of changes, or a list of them, whose results are given beside those
        of the base. `select_link` holds the segment or way ids whose trips to trace.
        """
        from routecast.api import assignment

        return assignment.assign(self._predictor, demand, scenario, select_link, context)

    def count_demand(
        self,
        trips: Any = None,
        *,
        zones: Any = None,
        zone_size: float | None = None,
        progress: ProgressCallback = ignore_progress,
        **reading: Unpack[ReadKeywords],
    ) -> Table:
        """Return a demand table for `assign`, counted from `trips` or else the training trips.

        The zones are those of the table `zones`, or squares with sides of `zone_size` metres.
        """
        from routecast.api import assignment

        model = self._predictor.model
        return assignment.count_demand(
            self.store, model, trips, zones, zone_size, progress, reading
        )

    def costs(self) -> Table:
        """Return a row for each segment: its costs in nats, its driving time and its usage."""
        model = self._predictor.model
        network = model.network
        costs = model.route_choice.base_model.costs
        statistics = model.segment_statistics
        entered_segment = network.turn_segment
        turn_only_costs = costs.turn - costs.segment[entered_segment]
        turn_cost_sums = sum_by_group(entered_segment, turn_only_costs, network.segment_count)
        in_degrees = np.bincount(entered_segment, minlength=network.segment_count)
        table = build_segment_table(
            network,
            np.arange(network.segment_count),
            cost=costs.segment,
            turn_cost=turn_cost_sums / np.maximum(in_degrees, 1),
            duration_s=model.travel_times.segment_seconds[-1],
            trips=statistics.trip_band,
            liking_s=statistics.preference_offset / model.metadata.nats_per_second,
        )
        return Table([table])

    def add_costs(self, graph: nx.MultiDiGraph[Any], attribute: str = "cost") -> None:
        """Set `attribute` to a positive cost on each edge of an osmnx graph, by OSM node ids."""
        costs = self._predictor.model.route_choice.base_model.costs
        add_turn_costs(graph, self.network, costs, attribute)

    def report(self, path: str | Path) -> None:
        """Write the training report as one HTML file."""
        from routecast.report import write_report

        write_report(
            self._predictor.model, self.version, Path(path), read_drift_history(self.store)
        )

    def _convert_trace(self, trace: Any) -> Any:
        return convert_trace(trace, self._predictor.model.time_zone)


def _build_od_body(
    origin: Waypoint,
    destination: Waypoint,
    via: Sequence[Waypoint],
    avoid: Sequence[str],
    context: Context,
) -> dict[str, Any]:
    """Return the request fields that `routes`, `samples` and `flow` share."""
    return {
        "origin": convert_waypoint(origin),
        "destination": convert_waypoint(destination),
        "via": convert_waypoints(via),
        "avoid": avoid,
        "context": context,
    }
