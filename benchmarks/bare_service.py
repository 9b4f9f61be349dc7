"""The HTTP baseline: FastAPI endpoints that validate routecast's request bodies, and no more."""

from fastapi import FastAPI

from routecast.serving.queries.destination import DestinationRequest
from routecast.serving.queries.likelihood import LikelihoodRequest
from routecast.serving.queries.routes import RoutesRequest

app = FastAPI()


@app.post("/v1/likelihood")
async def handle_likelihood(request: LikelihoodRequest) -> dict[str, int]:
    return {}


@app.post("/v1/routes")
async def handle_routes(request: RoutesRequest) -> dict[str, int]:
    return {}


@app.post("/v1/destination")
async def handle_destination(request: DestinationRequest) -> dict[str, int]:
    return {}


@app.get("/readyz")
async def handle_readiness() -> dict[str, int]:
    return {}
