"""How a reply prints and plots."""

import pickle

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import shapely.geometry

import routecast

matplotlib.use("agg")


@pytest.fixture
def model(town_store):
    yield routecast.load(town_store)
    plt.close("all")


def get_artists_by_label(axes):
    artists, labels = axes.get_legend_handles_labels()
    return dict(zip(labels, artists, strict=True))


def find_streets(axes):
    return [artist for artist in axes.collections if artist.get_gid() == "streets"]


def test_reply_prints_as_a_summary(model):
    points = model.example()
    endpoints = [(point["lat"], point["lon"]) for point in (points[0], points[-1])]
    routes = model.routes(*endpoints, k=50)
    destination = model.destination(points[:8], flow=True, region=True)
    for reply in (routes, destination, model.likelihood(points), model.flow(*endpoints)):
        assert len(repr(reply)) < 2000 < len(repr(dict(reply)))
    assert "routes: 50 items" in repr(routes)
    assert f"lat: {destination['estimate']['lat']:.5f}" in repr(destination)


def test_destination_plot_has_streets_trace_and_region(model):
    points = model.example()[:8]
    axes = model.destination([*points, {"lat": 0, "lon": 0}]).plot()
    expected_positions = [[point["lon"], point["lat"]] for point in points]
    assert get_artists_by_label(axes)["trace"].get_offsets().tolist() == expected_positions
    [streets] = find_streets(axes)
    assert len(streets.get_segments()) > 50
    assert np.ptp(axes.get_xlim()) < 0.1

    region = shapely.geometry.shape(model.destination(points, region=True)["region"])
    patch = get_artists_by_label(model.destination(points).plot())["80% region"]
    assert patch.get_path().get_extents().extents == pytest.approx(region.bounds)


def test_likelihood_plot_has_the_expected_route(model):
    reply = model.likelihood(model.example())
    line = get_artists_by_label(reply.plot())["expected route"]
    expected_route = reply["detour"]["expected_route"]
    assert line.get_xydata().tolist() == expected_route["geometry"]["coordinates"]
    assert find_streets(reply.plot(ax=plt.figure().gca())) == []


def test_pickled_reply_omits_the_model(model):
    reply = model.destination(model.example()[:8])
    content = pickle.dumps(reply)
    assert len(content) < 20_000
    assert "trace" in get_artists_by_label(pickle.loads(content).plot())
