"""Demand tables and assignment, and custom features from the command line."""

import json

import numpy as np
import polars as pl
import pytest

import routecast
from irl_core.errors import InputError
from irl_core.models.route_choice.closures import Closures, apply_closures
from irl_core.models.route_choice.mixture import RouteModel, factorise_component
from irl_core.network.features import Costs
from routecast.workflows.assign import assign_demand
from routecast.workflows.demand_table import read_demand
from routecast.workflows.scenario import Variant
from routecast.workflows.simulate import build_reference_model, get_demo_map_path
from tests.support.fleets import simulate_fleet_trips, write_trips
from tests.support.table_files import write_file

NODES = [(1, 0, 0), (2, 2, 1), (3, 2, -1), (4, 4, 0), (5, 6, 0), (6, -2, 0)]  # id, x, y in km
LINKS = [(6, 1, 1), (1, 2, 2), (1, 3, 3), (2, 4, 2), (3, 4, 2), (4, 5, 1), (2, 3, 1)]  # minutes


def get_feature_row(rows, feature):
    [row] = [row for row in rows if row["feature"] == feature]
    return row


def test_a_custom_feature_is_learned_and_estimated(town, tmp_path, run):
    scenic_ways = np.unique(town.segments.way)[::2]
    lines = [
        "Scenic roads",
        "",
        "OSM ID;Scenic;comment",
        *(f"{way};1,0;nice" for way in scenic_ways),
        "999999;1,0;gone",
        ";;",
    ]
    path = write_file(tmp_path / "scenic.csv", "\ufeff" + "\r\n".join(lines))
    network = routecast.build(town, features=[path])
    [feature] = network.custom_features
    np.testing.assert_allclose(
        feature.values, np.isin(town.segments.way, scenic_ways) * town.segments.length / 1000
    )
    assert [count for note, count in network.summary["notes"].items() if "'999999'" in note] == [1]

    reference = build_reference_model(town)
    feature_costs = 3 * feature.values
    costs = Costs(
        reference.costs.segment + feature_costs,
        reference.costs.turn + feature_costs[town.turn_segment],
    )
    model = RouteModel(town, reference.symbolic, (factorise_component(reference.symbolic, costs),))
    write_trips(tmp_path / "trips.csv", simulate_fleet_trips(model, 300, 0))
    arguments = f"--map {get_demo_map_path()} --trips trips.csv --features scenic.csv --json"
    estimate = get_feature_row(json.loads(run(f"estimate {arguments}"))["coefficients"], "scenic")
    assert abs(estimate["coefficient"] - 3) < 3 * estimate["standard_error"] < 2
    weights = json.loads(run(f"train {arguments} --store s"))["weights"]
    assert get_feature_row(weights, "scenic")["nats"] > 1


@pytest.fixture
def assign_one_row(town, tmp_path):
    """Return a function that assigns one pair of points, with the given extra CSV columns."""

    def assign_row(headers, cells):
        text = f"origin_lat,origin_lon,destination_lat,destination_lon{headers}\n"
        text += f"39.9973,-40.0201,40.007,-39.9963{cells}\n"
        demand = read_demand(write_file(tmp_path / "demand.csv", text))
        return assign_demand(Variant(build_reference_model(town), town.travel_time), None, demand)

    return assign_row


@pytest.mark.parametrize(
    ("headers", "cells", "expected_trips"),
    [
        ("", "", 1),
        (",trips", ',"1,200"', 1200),
        (",n_trips", ",1200", 1200),
        (",Volume (veh/h),note", ",1 200,survey", 1200),
    ],
)
def test_trip_counts_are_read(assign_one_row, headers, cells, expected_trips):
    assert assign_one_row(headers, cells).summary["assignment"]["trips"] == expected_trips


@pytest.mark.parametrize(
    ("headers", "cells", "reason"),
    [
        (",fahrten", ",1200", "unknown column 'fahrten'"),
        (",trips,factor", ",12,100", "unknown column 'factor'"),
        (",trips (thousands)", ",1.2", "unknown unit 'thousands'"),
        (",trips", ",1.2k", "line 2: `trips` has an unknown unit"),
        (",trips", ",1,200", "line 2: the row has more or fewer cells"),
        (",trips", ",-1", "line 2: the number of trips is below 0"),
    ],
)
def test_an_unclear_trip_count_is_refused(assign_one_row, headers, cells, reason):
    with pytest.raises(InputError, match=rf"demand\.csv.*{reason}"):
        assign_one_row(headers, cells)


def write_tntp_network(directory):
    header = "<NUMBER OF LINKS> 7\n<FIRST THRU NODE> 1\n<END OF METADATA>\n\n"
    header += "~\tinit_node\tterm_node\tcapacity\tlength\tfree_flow_time\t;\n"
    links = (
        f"\t{tail}\t{head}\t{900 + tail}\t{2 * minutes}\t{minutes}\t;\n"
        for tail, head, minutes in LINKS
    )
    nodes = (f"{node}\t{x}000\t{y}000\t;\n" for node, x, y in NODES)
    write_file(directory / "Toy_node.tntp", "Node\tX\tY\t;\n" + "".join(nodes))
    return write_file(directory / "Toy_net.tntp", header + "".join(links))


def test_a_link_table_is_trained_on_and_assigned(tmp_path, run):
    routes = ["6 1 2 4 5"] * 21 + ["6 1 3 4 5"] * 9
    trips = pl.DataFrame({"trip_id": range(30), "nodes": [route.split() for route in routes]})
    trips.write_parquet("routes.parquet")
    arguments = f"--map {write_tntp_network(tmp_path)} --trips routes.parquet"
    [estimate] = json.loads(run(f"estimate {arguments} --use travel_time --json"))["coefficients"]
    # Two routes take a minute more than the fastest.
    assert estimate["coefficient"] == pytest.approx(np.log(2 * 21 / 9), abs=1e-3)

    run(f"train {arguments} --store s")
    write_file(
        tmp_path / "Toy_trips.tntp",
        "<TOTAL OD FLOW> 104\n\nOrigin 6\n 5 : 100.0; 9 : 3;\nOrigin 4\n 2 : 1;\n",
    )
    write_file(tmp_path / "closures.csv", "way\n4\n")
    command = "assign --store s --demand Toy_trips.tntp --scenario closures.csv -o flows.csv --json"
    assert json.loads(run(command))["data"]["rows"]["dropped"] == [
        {"reason": "an end is not on the map", "count": 1, "examples": ["Toy_trips.tntp line 4"]},
        {"reason": "no route joins its ends", "count": 1, "examples": ["Toy_trips.tntp line 6"]},
    ]
    flows = {row["way"]: row for row in pl.read_csv("flows.csv").to_dicts()}
    assert flows[4]["flow"] + flows[5]["flow"] == pytest.approx(100)
    assert flows[4]["flow"] == pytest.approx(70, abs=10)
    assert (flows[4]["scenario_flow"], flows[5]["scenario_flow"]) == pytest.approx((0, 100))
    logsum_changes = pl.read_csv("flows-logsums.csv")["logsum_change"].to_list()
    # A mixture's change is a mean of logarithms, so Jensen's inequality bounds it.
    assert logsum_changes[0] <= np.log(flows[5]["flow"] / 100)
    assert logsum_changes[1:] == [None, None]

    # Without coordinates, each node is a zone and a new link needs a length.
    model = routecast.load("s")
    demand = model.count_demand()
    assert demand.to_polars().select("origin_node", "destination_node", "trips").rows() == [
        (6, 5, 30)
    ]
    assert demand.summary["demand"]["privacy_filter"] == "personal"
    link = pl.DataFrame({"from_node": [1], "to_node": [4]})
    with pytest.raises(InputError, match="needs `length_m`"):
        model.assign(demand, scenario=link)
    flows, _ = model.assign(demand, scenario=link.with_columns(length_km=2))
    assert flows.summary["assignment"]["km_change"] < 0


def test_flows_and_logsums_equal_a_logit_over_the_three_routes(tmp_path):
    network = routecast.build(write_tntp_network(tmp_path))
    symbolic = build_reference_model(network).symbolic
    minutes = network.travel_time / 60
    costs = Costs(minutes, minutes[network.turn_segment])
    base = RouteModel(network, symbolic, (factorise_component(symbolic, costs),))
    [scenario] = apply_closures([base], Closures.from_segments(np.array([3])))  # the link 2 to 4
    demand = read_demand(pl.DataFrame({"origin": [6], "destination": [5], "trips": [100]}))
    flows, pairs, _ = assign_demand(
        Variant(base, network.travel_time), Variant(scenario, network.travel_time), demand
    )

    # The route over that link takes 6 minutes, and the two others 7.
    probability = np.exp(-6) / (np.exp(-6) + 2 * np.exp(-7))
    assert flows.filter(way=4)["flow"].item() == pytest.approx(100 * probability)
    assert pairs["logsum_change"].item() == pytest.approx(np.log(1 - probability))
