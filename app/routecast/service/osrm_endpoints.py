"""The GET paths of OSRM's protocol. They hold positions, so only `get_path_label` may be logged."""

from functools import partial

from fastapi import FastAPI, Request, Response

from irl_core.errors import NoMatchError, NoModelError, RoutecastError
from irl_core.utils.cancellation import declare_long_step
from routecast.service.metrics import Metrics
from routecast.service.reloader import ModelReloader
from routecast.service.responses import build_json_response
from routecast.service.scheduler import Scheduler
from routecast.service.short_requests import is_short_osrm_request
from routecast.serving.error_codes import get_error_code
from routecast.serving.osrm.requests import SERVICES, OsrmError, parse_request
from routecast.serving.osrm.services import handle_request

_PATH_PREFIXES = tuple(f"/{service}/" for service in SERVICES)
_ERROR_STATUS = 400  # of all of OSRM's codes
_URL_PARSING_COST = 4  # of a byte, in bytes of JSON


def get_path_label(path: str) -> str | None:
    """Return a constant such as "/route/v1" if `path` is under an OSRM service, or else None."""
    if not path.startswith(_PATH_PREFIXES):
        return None
    return path[: path.index("/", 1)] + "/v1"


def add_osrm_routes(
    app: FastAPI, reloader: ModelReloader, metrics: Metrics, scheduler: Scheduler
) -> None:
    """Add the routes, which OpenAPI does not describe. Add them last: one is a catch-all."""

    def process_url(path: str, query: str) -> Response:
        try:
            request = parse_request(path, query)
            if not is_short_osrm_request(request):
                declare_long_step()
            content = handle_request(reloader.get_predictor(), request)
        except NoModelError:
            raise  # status 503, so that a load balancer retries
        except RoutecastError as error:
            if isinstance(error, NoMatchError):
                metrics.record_trace(is_matched=False)
            code = error.code if isinstance(error, OsrmError) else get_error_code(error)
            return build_json_response({"code": code, "message": str(error)}, _ERROR_STATUS)
        if request.service == "match":
            metrics.record_trace(is_matched=True)
        return build_json_response(content)

    async def handle_get(request: Request) -> Response:
        query = request.scope["query_string"].decode("latin-1")
        path = request.scope["path"]
        url_bytes = _URL_PARSING_COST * (len(path) + len(query))
        return await scheduler.run(partial(process_url, path, query), request.receive, url_bytes)

    for prefix in _PATH_PREFIXES:
        app.add_route(prefix + "{rest:path}", handle_get, include_in_schema=False)
    # Any other service, such as trip, gets InvalidService from the parser.
    app.add_route("/{service}/v1/{profile}/{coordinates}", handle_get, include_in_schema=False)
