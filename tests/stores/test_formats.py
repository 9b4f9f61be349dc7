"""A small store of each format, which every later release must open whole.

`format-1` was trained on simulated trips on the map below: python -m tests.stores.test_formats
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import routecast
from routecast.storage.trip_store import TripStore
from tests.support.drawing import draw_map

HERE = Path(__file__).parent
PICTURE = """
    a-------b-------c
    |       |       |
    d-------e-------f
"""


def answers(model):
    first, last = model.network.format_segment_ids(np.array([0, -1]))
    [route] = model.routes(first, last)["routes"]
    forecast = model.destination(segments=route["segments"][:2])
    return {
        "log_probability": route["log_probability"],
        "duration_s": route["duration_s"],
        "detour_score": model.likelihood(segments=route["segments"])["detour_score"],
        "likeliest_place": forecast["destinations"][0]["probability"],
        "trips": TripStore(model.store)
        .load_training_trips(model.store.load("v1").sources)
        .trip_count,
    }


@pytest.mark.parametrize("name", ["format-1"])
def test_a_stored_model_gives_the_answers_that_it_gave(name, tmp_path):
    model = routecast.load(shutil.copytree(HERE / name, tmp_path / name))
    assert answers(model) == pytest.approx(
        json.loads((HERE / f"{name}.json").read_text()), rel=1e-4
    )


if __name__ == "__main__":
    network = draw_map(PICTURE, ["abc", "def", "ad", "be", "cf"], scale=4).network
    trained = routecast.train(
        network, routecast.simulate(network, 40, km=(0.5, 1.5)), HERE / "format-1"
    )
    (HERE / "format-1.json").write_text(json.dumps(answers(trained), indent=1) + "\n")
    for unwanted in (".lock", "v1.html"):
        (HERE / "format-1" / unwanted).unlink(missing_ok=True)
