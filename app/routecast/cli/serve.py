"""The `serve` command."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from routecast.cli.options import CONFIG_HELP, Port

app = Typer()


@app.command()
def serve(
    store: Annotated[
        str | None, Option(metavar="DIR", help="The directory or URL of the model store.")
    ] = None,
    host: Annotated[
        str | None, Option(help="Loopback by default. Any other address needs ROUTECAST_API_KEY.")
    ] = None,
    port: Port = None,
    workers: Annotated[
        int | None, Option(min=1, help="The number of processes. They share the model's memory.")
    ] = None,
    no_auth: Annotated[
        bool, Option("--no-auth", help="Allow any address and Host header without a key.")
    ] = False,
    closures: Annotated[
        Path | None, Option(metavar="FILE", help="By default, closures.csv in the store.")
    ] = None,
    keep_alive_seconds: Annotated[
        int | None, Option(min=1, help="The timeout of an idle connection. 75 by default.")
    ] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help=CONFIG_HELP)] = None,
) -> None:
    """Serve the store's live model over HTTP.

    Example: routecast serve --store models --port 8000
    """
    from routecast.service import server
    from routecast.settings import Settings

    settings = Settings.load(
        config,
        store=store,
        host=host,
        port=port,
        workers=workers,
        no_auth=no_auth or None,
        closures=closures,
        keep_alive_seconds=keep_alive_seconds,
    )
    server.serve(settings)
