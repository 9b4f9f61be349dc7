"""Which requests may start on the event loop, as far as their fields show.

Each should take a few milliseconds at most. A cost that shows only later, such as a hard trace or a
new `avoid` set, is declared where it arises, by `declare_long_step`.
"""

from routecast.serving.osrm.requests import OsrmRequest
from routecast.serving.queries.destination import DestinationRequest
from routecast.serving.queries.likelihood import LikelihoodRequest
from routecast.serving.queries.match import MatchRequest
from routecast.serving.queries.matrix import MatrixRequest
from routecast.serving.queries.routes import RoutesRequest
from routecast.serving.requests import NearestRequest

_MAX_ROUTES = 3
_MAX_POINTS = 8  # of a matrix, or candidate destinations
_MAX_OSRM_FIXES = 10  # each ends a leg, which is serialised in Python


def is_short_routes(request: RoutesRequest) -> bool:
    return request.k <= _MAX_ROUTES and request.max_overlap is None and not request.via


def is_short_matrix(request: MatrixRequest) -> bool:
    return len(request.origins) + len(request.destinations) <= _MAX_POINTS


def is_short_match(_request: MatchRequest) -> bool:
    return True  # the matcher declares a long or hard trace


def is_short_likelihood(request: LikelihoodRequest) -> bool:
    return request.nodes is None and not request.via


def is_short_destination(request: DestinationRequest) -> bool:
    if request.nodes is not None or request.flow or request.region:
        return False
    return len(request.candidates or ()) <= _MAX_POINTS


def is_short_nearest(request: NearestRequest) -> bool:
    return request.among is None


def is_short_osrm_request(request: OsrmRequest) -> bool:
    options = request.options
    if options.steps:
        return False
    coordinate_count = len(request.coordinates)
    match request.service:
        case "route":
            return coordinate_count == 2 and not options.alternatives
        case "table":
            source_count = len(options.sources) or coordinate_count
            destination_count = len(options.destinations) or coordinate_count
            return max(coordinate_count, source_count + destination_count) <= _MAX_POINTS
        case "match":
            return coordinate_count <= _MAX_OSRM_FIXES
        case _:
            return options.number <= _MAX_POINTS
