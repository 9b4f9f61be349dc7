"""The `demo` command: train on simulated trips in a temporary store, and serve the model."""

import json

import routecast
from irl_core.models.fleet_model import FleetModel
from routecast.cli.model_summary import format_model_record
from routecast.cli.printing import print_result
from routecast.cli.progress import open_progress_bars
from routecast.service import server
from routecast.serving.examples import build_example_requests
from routecast.settings import Settings
from routecast.storage.temporary import create_temporary_directory
from routecast.workflows.simulate import get_demo_map_path

_TRIP_COUNT = 600


def run_demo(map_source: str | None, port: int | None) -> None:
    """Serve until interrupted. Without `map_source`, the map is the fictional town."""
    with create_temporary_directory() as store_directory:
        settings = Settings.load(store=store_directory, port=port)
        server.check_address(settings)
        with open_progress_bars() as on_progress:
            network = routecast.build(map_source or get_demo_map_path(), progress=on_progress)
            trips = routecast.simulate(network, _TRIP_COUNT, progress=on_progress)
            model = routecast.train(network, trips, store_directory, progress=on_progress)
        print(f"The trips are simulated{'' if map_source else ', and the town is made up'}.")
        print_result(None, format_model_record(model.record), as_json=False)
        _print_example_requests(model.store.load(model.version), settings)
        server.serve(settings)


def _print_example_requests(model: FleetModel, settings: Settings) -> None:
    bodies = build_example_requests(model)
    base_url = f"http://127.0.0.1:{settings.port}"
    headers = "-H 'Content-Type: application/json'"
    if settings.api_key:
        headers += ' -H "X-API-Key: $ROUTECAST_API_KEY"'
    print("\nTry these in another terminal:")
    for path in ("routes", "likelihood", "destination"):
        print(f"\ncurl {base_url}/v1/{path} {headers} -d '{json.dumps(bodies[path])}'")
    print(f"\nThe map is at {base_url}/", flush=True)
