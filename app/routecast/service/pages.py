"""The map page and the OpenAPI page.

Neither loads anything from another host. All their URLs are relative, so they work under any path
prefix that a reverse proxy adds.
"""

import copy
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fastapi import FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse
from fastapi.staticfiles import StaticFiles

from irl_core.errors import RoutecastError
from routecast.service.reloader import ModelReloader
from routecast.serving.examples import build_example_requests

SWAGGER_ASSET_PATH = "static-offline-docs"
_PAGE_DIRECTORY = Path(__file__).parent / "page"


def add_map_page(app: FastAPI, base_map: str | None) -> None:
    """Serve the page at /, with a content security policy that allows only `base_map`'s host."""
    tile_origin = ""
    if base_map:
        url = urlsplit(base_map)
        tile_origin = f"{url.scheme}://{url.netloc}"
    policy = f"default-src 'self'; img-src 'self' data: {tile_origin}; frame-ancestors 'self'"

    @app.get("/", include_in_schema=False)
    def get_map_page() -> FileResponse:
        headers = {"Content-Security-Policy": policy}
        return FileResponse(_PAGE_DIRECTORY / "index.html", headers=headers)

    app.mount("/page", StaticFiles(directory=_PAGE_DIRECTORY))
    app.mount("/leaflet", StaticFiles(directory=str(files("xstatic.pkg.leaflet") / "data")))


def add_openapi_page(app: FastAPI) -> None:
    """Serve Swagger UI at /docs. `app` must serve its assets at `SWAGGER_ASSET_PATH`."""

    @app.get("/docs", include_in_schema=False)
    def get_openapi_page() -> HTMLResponse:
        return get_swagger_ui_html(
            title=f"{app.title} API",
            openapi_url="openapi.json",
            swagger_js_url=f"{SWAGGER_ASSET_PATH}/swagger-ui-bundle.js",
            swagger_css_url=f"{SWAGGER_ASSET_PATH}/swagger-ui.css",
            swagger_favicon_url=f"{SWAGGER_ASSET_PATH}/favicon.png",
            swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
        )


def add_openapi_examples(app: FastAPI, reloader: ModelReloader) -> None:
    """Give each POST path of the OpenAPI document an example that runs on the served model."""
    build_base_document = app.openapi

    def build_document() -> dict[str, Any]:
        document = copy.deepcopy(build_base_document())
        with suppress(RoutecastError):
            for name, body in build_example_requests(reloader.get_predictor().model).items():
                content = document["paths"][f"/v1/{name}"]["post"]["requestBody"]["content"]
                content["application/json"]["example"] = body
        return document

    app.openapi = build_document  # type: ignore[method-assign]
