"""Assembly of the ASGI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from irl_core.errors import RoutecastError
from irl_core.utils.threads import get_core_count
from routecast.service import pages
from routecast.service.access_log import AccessLogMiddleware
from routecast.service.admission import AdmissionMiddleware
from routecast.service.endpoints import (
    ENDPOINTS,
    DispatchMiddleware,
    UnparsedRoute,
    build_route_handler,
)
from routecast.service.metrics import Metrics
from routecast.service.osrm_endpoints import add_osrm_routes
from routecast.service.polling import poll_in_background
from routecast.service.reloader import POLL_INTERVAL_S, ModelReloader
from routecast.service.responses import build_json_response, handle_error
from routecast.service.scheduler import Scheduler
from routecast.serving.responses import ErrorResponse
from routecast.settings import Settings
from routecast.storage.model_store import Store

_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"model": ErrorResponse} for status in (401, 403, 413, 422, 503)
}


def create_app(settings: Settings, store: Store | None = None) -> FastAPI:
    """Return the application. It is ready as soon as it listens, unless the store is empty.

    `store` is the local directory to serve, by default `settings.store`. For a remote store,
    `server.serve` passes the local copy that it keeps up to date.
    """
    store = store or Store.at(settings.get_required("store"))
    reloader = ModelReloader(settings, store)
    metrics = Metrics(reloader, store)
    scheduler = Scheduler(settings.max_pending, get_core_count())

    @asynccontextmanager
    async def run_lifespan(_: FastAPI) -> AsyncIterator[None]:
        reloader.refresh()
        with poll_in_background(reloader.refresh, POLL_INTERVAL_S):
            yield
        scheduler.close()

    app = FastAPIOffline(
        title="routecast",
        version=version("routecast"),
        lifespan=run_lifespan,
        servers=[{"url": "."}],  # relative to /openapi.json, which a proxy may have prefixed
        docs_url=None,
        redoc_url=None,
        static_url=f"/{pages.SWAGGER_ASSET_PATH}",
        exception_handlers={RoutecastError: handle_error, HTTPException: handle_error},
        # OpenTelemetry's spans would hold the URLs of OSRM's paths, and so positions.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    _add_api_routes(app, settings, reloader, metrics, scheduler)
    _add_probe_routes(app, reloader, metrics)
    pages.add_map_page(app, settings.base_map)
    pages.add_openapi_page(app)
    # The OpenAPI document needs no key, and its examples would show where the fleet drives.
    if not settings.api_key:
        pages.add_openapi_examples(app, reloader)
    known_paths = frozenset(getattr(route, "path", "") for route in app.routes)
    add_osrm_routes(app, reloader, metrics, scheduler)

    # The middleware that is added last runs first.
    app.add_middleware(DispatchMiddleware, routes=app.routes)
    body_limits = {f"/v1/{endpoint.name}": endpoint.max_body_bytes for endpoint in ENDPOINTS}
    app.add_middleware(AdmissionMiddleware, settings=settings, body_limits=body_limits)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=("GET", "POST"),
            allow_headers=("Authorization", "X-API-Key"),
        )
    app.add_middleware(AccessLogMiddleware, metrics=metrics, known_paths=known_paths)
    return app


def _add_api_routes(
    app: FastAPI,
    settings: Settings,
    reloader: ModelReloader,
    metrics: Metrics,
    scheduler: Scheduler,
) -> None:
    # This only documents the key. AdmissionMiddleware checks it.
    security = [Depends(HTTPBearer(auto_error=False))] if settings.api_key else []
    for endpoint in ENDPOINTS:
        app.router.add_api_route(
            f"/v1/{endpoint.name}",
            build_route_handler(endpoint, reloader, metrics, scheduler),
            methods=["POST"],
            name=endpoint.name,
            description=endpoint.compute_response.__doc__,
            response_model=endpoint.response_type,
            responses=_ERROR_RESPONSES,
            dependencies=security,
            route_class_override=UnparsedRoute,
        )

    def build_model_response() -> Response:
        record = reloader.get_predictor().describe()
        record["base_map"] = settings.base_map
        closures_error = reloader.closures_error
        if closures_error:
            record["closures"] |= {"error": closures_error}
        return build_json_response(record)

    @app.get("/v1/model", name="model", responses=_ERROR_RESPONSES, dependencies=security)
    async def get_model_record(request: Request) -> Response:
        """Return the model's version, data summary, weights, held-out scores and closures."""
        return await scheduler.run(build_model_response, request.receive, input_bytes=0)


def _add_probe_routes(app: FastAPI, reloader: ModelReloader, metrics: Metrics) -> None:
    @app.get("/healthz", name="healthz")
    async def get_liveness() -> dict[str, str]:
        """Succeed if the process is alive."""
        return {"status": "alive"}

    @app.get("/readyz", name="readyz", responses={503: _ERROR_RESPONSES[503]})
    async def get_readiness() -> dict[str, str]:
        """Succeed if a model is loaded and warmed up."""
        return {"status": "ready", "model_version": reloader.get_predictor().version}

    @app.get("/metrics", name="prometheus", response_class=PlainTextResponse)
    def get_metrics() -> Response:
        """Return request counts and latencies, and the state of the model and the closures."""
        return Response(metrics.render_text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
