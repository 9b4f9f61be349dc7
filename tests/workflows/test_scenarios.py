"""Scenarios and select-link flows, against enumeration on maps that are built with the changes."""

import json
import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import routecast
from irl_core.errors import DivergenceError, InputError
from irl_core.models.route_choice.analysis import analyze_network
from irl_core.models.route_choice.context_classes import LatentClass
from irl_core.models.route_choice.linear_costs import (
    CostParameters,
    LinearCosts,
    build_feature_terms,
)
from irl_core.models.route_choice.mixture import factorise_component
from irl_core.network.features import Costs, get_feature_names
from irl_core.network.new_links import NewLink, add_links
from irl_core.network.readers.attribute_tables import add_custom_features
from routecast.serving.predictor import Predictor
from tests.support.drawing import compute_way_id, draw_map
from tests.support.drawn_fleets import build_drawn_trips, train_on_drawn_trips
from tests.support.enumeration import enumerate_routes, sum_expected_counts
from tests.support.table_files import write_file

PICTURE = """
    a---b---c---d
        |   |   |
        e---f---g---h
"""
WAYS = {name: {"maxspeed": "40"} for name in ("ab", "bc", "cd", "be", "cf", "dg", "efg", "gh")}
RESTRICTIONS = [("no_right_turn", "ab", ["bc"], "cf")]
TOLLS = {"cd": 1.0}
MAIN_WEIGHTS = {"travel_time": 9, "length": 12, "slow": 2, "left": 0.7, "right": 0.3, "fee": 0.8}
OUTLIER_WEIGHTS = {"travel_time": 4, "length": 14, "straight": 0.2, "fee": 0.1, "scenic": -3}
SHARED_WEIGHTS = {"u_turn": 9, "dead_end": 9, "gate": 0.5}
PAIRS = {("a", "h"): 100, ("h", "b"): 40, ("e", "d"): 7}
DEMAND = pl.DataFrame(
    [(ord(origin), ord(destination), trips) for (origin, destination), trips in PAIRS.items()],
    schema=["origin", "destination", "trips"],
    orient="row",
)
NATS_PER_SECOND = 0.05


def get_segment_id(drawn, name):
    return drawn.network.format_segment_ids(np.array([drawn.segment(name)]))[0]


def list_segment_names(drawn):
    return [drawn.format_route([segment]) for segment in range(drawn.network.segment_count)]


def draw_variant(ways=None, tolls=TOLLS, scenic=(), gate=0.0):
    """Return the map with more or other `ways`, and with a feature of each kind."""
    drawn = draw_map(PICTURE, WAYS | (ways or {}), RESTRICTIONS)
    tables = [
        {"segment": [get_segment_id(drawn, name) for name in tolls], "fee": list(tolls.values())},
        {"way": [compute_way_id(name) for name in ("gh", *scenic)], "scenic": 1.0, "unused": 1.0},
        {"from_way": [compute_way_id("ab")], "to_way": [compute_way_id("be")], "gate": gate},
    ]
    for table in tables:
        drawn.network = add_custom_features(drawn.network, pl.DataFrame(table))
    return drawn


def build_route_choice(template, drawn):
    """Return a mixture with known weights, and with an offset on the segment from b to e."""
    network = drawn.network
    symbolic = analyze_network(network)
    offsets = 0.4 * (np.arange(network.segment_count) == drawn.segment("be"))
    classes = []
    for weight_by_name in (MAIN_WEIGHTS | SHARED_WEIGHTS, OUTLIER_WEIGHTS | SHARED_WEIGHTS):
        weights = np.array([weight_by_name.get(name, 0.0) for name in get_feature_names(network)])
        costs = LinearCosts(network, build_feature_terms(network)).compute_costs(weights)
        costs = Costs(costs.segment + offsets, costs.turn + offsets[network.turn_segment])
        parameters = CostParameters.from_weights(network, weights)
        classes.append(LatentClass(factorise_component(symbolic, costs), parameters))
    return replace(
        template,
        network=network,
        symbolic=symbolic,
        classes=(classes[0],),
        outlier_classes=(classes[1],),
        outlier_weight=0.3,
    )


@pytest.fixture(scope="module")
def drawn():
    return draw_variant()


@pytest.fixture(scope="module")
def fleet_model(drawn):
    trips = build_drawn_trips(drawn, [(str(driver), "abcdgh") for driver in range(5)])
    trained = train_on_drawn_trips(drawn, trips)
    return replace(
        trained,
        route_choice=build_route_choice(trained.route_choice, drawn),
        metadata=trained.metadata.model_copy(update={"nats_per_second": NATS_PER_SECOND}),
    )


@pytest.fixture
def model(fleet_model):
    return routecast.Model(None, Predictor(fleet_model, "v1"))


def enumerate_demand(fleet_model, drawn, closed=(), selected=None):
    """Return flows by the two nodes of a segment, and each pair's logsum and counted trips."""
    route_model = build_route_choice(fleet_model.route_choice, drawn).base_model
    segments = drawn.network.segments
    closed_segments = [drawn.segment(name) for name in closed]
    weighted_routes, logsums, trip_counts = [], [], []
    for (origin, destination), trip_count in PAIRS.items():
        starts = [(start, 0.0, 0.0) for start in np.flatnonzero(segments.from_node == ord(origin))]
        ends = np.flatnonzero(segments.to_node == ord(destination))
        ends = [(end, segments.length[end], 0.0) for end in ends]
        probabilities, log_z = enumerate_routes(route_model, starts, ends, closed_segments, 34)
        routes = [
            (route, trip_count * probability)
            for (route, *_), probability in probabilities.items()
            if selected is None or any(drawn.segment(name) in route for name in selected)
        ]
        weighted_routes += routes
        logsums.append(log_z @ route_model.mixture_weights)
        trip_counts.append(sum(count for _, count in routes))
    flows = sum_expected_counts(drawn.network, weighted_routes)
    return dict(zip(list_segment_names(drawn), flows, strict=True)), logsums, trip_counts


def assert_flows_equal(table, column, expected):
    flows = dict.fromkeys(expected, 0.0)
    for row in table.to_polars().to_dicts():
        flows[chr(row["from_node"]) + chr(row["to_node"])] = row[column]
    assert flows == pytest.approx(expected, abs=1e-4)


def way_table(name, **columns):
    return pl.DataFrame({"way": [compute_way_id(name)], **columns})


def link_table(name, **columns):
    return pl.DataFrame({"from_node": [ord(name[0])], "to_node": [ord(name[1])], **columns})


CHANGES = {
    "speed": (way_table("efg", speed_kmh=20), {"ways": {"efg": {"maxspeed": "20"}}}),
    "speed in mph": (
        way_table("be", **{"Speed (mph)": 50}),
        {"ways": {"be": {"maxspeed": "50 mph"}}},
    ),
    "toll": (way_table("dg", fee=2.5), {"tolls": TOLLS | {"dg": 2.5, "gd": 2.5}}),
    "feature per km": (way_table("efg", scenic=True), {"scenic": ["efg"]}),
    "turn feature": (
        pl.DataFrame({"from_way": compute_way_id("ab"), "to_way": compute_way_id("be"), "gate": 3}),
        {"gate": 3.0},
    ),
    "one-way link": (
        link_table("cg", speed_kmh=60, road_class="primary", fee=0.5),
        {
            "ways": {"cg": {"maxspeed": "60", "highway": "primary", "oneway": "yes"}},
            "tolls": TOLLS | {"cg": 0.5},
        },
    ),
    "two tables": (
        [link_table("ae", two_way=True), way_table("bc", speed_kmh=70)],
        {"ways": {"ae": {"maxspeed": "40"}, "bc": {"maxspeed": "70"}}},
    ),
}


@pytest.mark.parametrize("closed", [(), ("fg",)], ids=["open", "on closures"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_scenario_equals_enumeration_on_the_changed_map(
    model, fleet_model, drawn, change, closed
):
    scenario, map_changes = CHANGES[change]
    changed = draw_variant(**map_changes)
    if closed:
        model.close(pl.DataFrame({"segment": [get_segment_id(drawn, name) for name in closed]}))
    selected = "cd", "dg", "fc"  # a route can use several, or one twice
    flows, pairs = model.assign(
        DEMAND, scenario=scenario, select_link=[get_segment_id(drawn, name) for name in selected]
    )
    totals = flows.summary["assignment"]
    logsums = {}
    for prefix, variant in (("", drawn), ("scenario_", changed)):
        expected_flows, logsums[prefix], _ = enumerate_demand(fleet_model, variant, closed)
        selected_flows, _, selected_trips = enumerate_demand(fleet_model, variant, closed, selected)
        new_links = dict.fromkeys(set(list_segment_names(changed)) - set(expected_flows), 0.0)
        assert_flows_equal(flows, f"{prefix}flow", expected_flows | new_links)
        assert_flows_equal(flows, f"{prefix}select_link_flow", selected_flows | new_links)
        columns = pairs.to_polars()
        np.testing.assert_allclose(columns[f"{prefix}logsum"], logsums[prefix], atol=1e-4)
        np.testing.assert_allclose(columns[f"{prefix}select_link_trips"], selected_trips, atol=1e-4)
        expected_km = list(expected_flows.values()) @ variant.network.segments.length / 1000
        assert totals[f"{prefix}km"] == pytest.approx(expected_km, abs=1e-3)
    expected_change = np.subtract(logsums["scenario_"], logsums[""]) @ list(PAIRS.values())
    assert totals["logsum_change"] == pytest.approx(expected_change, abs=1e-2)


def test_a_table_of_closures_stacks_on_the_models_closures(model, fleet_model, drawn):
    model.close(way_table("cf"))
    flows, _ = model.assign(DEMAND, scenario=way_table("dg", why="works"))
    expected, _, _ = enumerate_demand(fleet_model, drawn, ("cf", "fc", "dg", "gd"))
    assert_flows_equal(flows, "scenario_flow", expected)
    assert flows.summary["closures"]["closed"] == flows.summary["base_closures"]["closed"] == 2


def test_vehicle_hours_follow_speeds_and_penalties(model, drawn):
    demand = DEMAND.head(1)  # each of its 100 trips drives from a to b
    model.close(way_table("ab", penalty_s=18))
    totals = model.assign(demand, scenario=way_table("ab", penalty_s=36))[0].summary["assignment"]
    assert totals["hours_change"] == pytest.approx(1, rel=1e-3)
    assert totals["logsum_change"] == pytest.approx(-100 * 36 * NATS_PER_SECOND, rel=1e-3)

    totals = model.assign(demand, scenario=way_table("ab", speed_kmh=20))[0].summary["assignment"]
    seconds = model.costs().to_polars()["duration_s"][drawn.segment("ab")]
    assert totals["hours_change"] == pytest.approx(100 * seconds / 3600, rel=1e-3)


def test_trips_that_are_cut_off_save_nothing(model):
    totals = model.assign(DEMAND, scenario=way_table("gh"))[0].summary["assignment"]
    assert totals["cut_off_trips"] == 140
    assert totals["scenario_km"] < totals["km"] / 10
    assert (totals["km_change"], totals["hours_change"]) == pytest.approx((0, 0), abs=1e-4)


def test_a_new_link_connects_trips_and_can_be_selected(model):
    model.close(way_table("gh"))
    scenario = link_table("dh")
    [segment] = model.assign(DEMAND, scenario=scenario)[0].summary["scenario"]["new_segments"]
    assert (segment["speed_kmh"], segment["road_class"]) == (40, "residential")
    flows, _ = model.assign(DEMAND, scenario=scenario, select_link=segment["segment"])
    totals = flows.summary["assignment"]
    assert (totals["connected_trips"], totals["select_link_trips"]) == (100, 0)
    assert totals["scenario_select_link_trips"] == pytest.approx(100)


def test_a_row_applies_only_in_its_period(model):
    scenario = way_table("bc", speed_kmh=10, **{"from": "2030-05-01", "until": "2030-05-01"})
    for departure, expected_count in (("2030-05-01T08:00", 2), ("2030-05-02T08:00", 0)):
        flows, _ = model.assign(DEMAND, scenario=scenario, context={"departure": departure})
        assert flows.summary["scenario"]["speeds"] == expected_count
        assert (flows.summary["assignment"]["logsum_change"] < 0) == bool(expected_count)


def test_a_subsidy_that_makes_a_cycle_free_is_refused(model, drawn):
    with pytest.raises(DivergenceError, match=f"diverges.*{get_segment_id(drawn, 'cf')}"):
        model.assign(DEMAND, scenario=way_table("cf", fee=-100))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("way,toll\n{bc},2", "unknown column 'toll'.*fee, scenic"),
        ("way,ring_road\n{bc},1", "unknown column 'ring_road'"),
        ("way,fee (cents)\n{bc},200", "unknown column"),
        ("way,speed_factor\n{bc},0.5", "unknown column"),
        ("way,speed\n{bc},30", "line 2: 'speed' has no unit"),
        ("way,speed (knots)\n{bc},30", "unknown unit"),
        ("way,speed_kmh\n{bc},0", "line 2: the speed must be from"),
        ("way,speed_kmh\n{bc},30\n{efg},", "line 3: the row changes nothing"),
        ("way,speed_kmh\n{bc},30\n{bc},50", "line 3: an earlier row"),
        ("way,speed_kmh\n{bc},#N/A", "line 2: the row changes nothing"),
        ("way,speed_kmh\n5,30", "no id is on this map"),
        ("way,closed\n{bc},maybe", "must be true or false"),
        ("way,fee\n{efg},2", "has several"),
        ("way,unused\n{bc},2", "weight of 0"),
        ("way,gate\n{bc},2", "applies only to a turn"),
        ("way,lanes\n{bc},2", "applies only to a new link"),
        ("way,from_node,to_node\n{bc},98,99", "several kinds of id"),
        ("from_node,to_node,speed_kmh\n98,99,30", "joins these nodes already"),
        ("from_node,to_node\n97,101\n97,101", "line 3: an earlier row joins"),
        ("from_node,to_node\n97,5", "`to_node` is not a junction"),
        ("from_node,to_node,length\n97,101,2", "has no unit"),
        ("from_node,to_node,length_m\n97,101,0.2", "check its unit"),
        ("from_node,to_node,road_class\n97,101,bridge", "must be one of motorway"),
        ("from_node,to_node,closed\n97,101,true", "applies only to a `segment`"),
    ],
)
def test_an_unclear_scenario_is_refused(model, tmp_path, text, reason):
    text = text.format(bc=compute_way_id("bc"), efg=compute_way_id("efg"))
    with pytest.raises(InputError, match=rf"plan\.csv.*{reason}"):
        model.assign(DEMAND, scenario=write_file(tmp_path / "plan.csv", text + "\n"))


def test_one_table_holds_every_kind_of_change(model, drawn, tmp_path):
    text = "\n".join(
        [
            "way;segment;from_node;to_node;Speed km/h;fee;closed;note",
            f";{get_segment_id(drawn, 'cb')};;;12,5;;;outranks its way",
            f"{compute_way_id('bc')};;;;30;1,5;;",
            f"{compute_way_id('cf')};;;;;;yes;",
            ";;97;101;50;;;bypass",
        ]
    )
    flows, _ = model.assign(DEMAND, scenario=write_file(tmp_path / "plan.csv", text))
    tables = [
        way_table("bc", speed_kmh=30, fee=1.5),
        pl.DataFrame({"segment": [get_segment_id(drawn, "cb")], "speed_kmh": 12.5}),
        way_table("cf"),
        link_table("ae", speed_kmh=50),
    ]
    assert flows.summary == model.assign(DEMAND, scenario=tables)[0].summary


@pytest.mark.parametrize("text", ["way", "way,speed_kmh", "from_node,to_node", "way\n5"])
def test_a_scenario_that_names_no_road_changes_nothing(model, tmp_path, text):
    flows, _ = model.assign(DEMAND, scenario=write_file(tmp_path / "plan.csv", text + "\n"))
    assert not flows.to_polars()["flow_change"].abs().max()


def test_an_unknown_select_link_is_refused(model):
    with pytest.raises(InputError, match="select_link=5` is no segment id"):
        model.assign(DEMAND, select_link=5)


def test_no_route_passes_a_centroid_on_a_new_link(tmp_path):
    write_file(
        tmp_path / "node.csv",
        "node_id,x_coord,y_coord,node_type\n1,0,0,centroid\n2,0.01,0,\n3,0.01,0.01,\n",
    )
    write_file(
        tmp_path / "link.csv",
        "link_id,from_node_id,to_node_id,capacity\n1,1,2,900\n2,2,1,900\n3,2,3,0\n",
    )
    network = routecast.build(tmp_path)
    assert (
        network.summary["notes"][
            "segments have a value in a column that became the feature `capacity`"
        ]
        == 2
    )
    extended = add_links(network, [NewLink(1, 3, True, 1600.0, 10.0, 1.0, 5)]).network
    assert set(extended.segments.from_node[extended.turn_segment]) == {2, 3}


def test_the_command_applies_the_stores_closures(town, town_store, tmp_path, run):
    shutil.copytree(town_store.directory, tmp_path / "models")
    run("demand --store models -o od.csv")
    write_file(tmp_path / "slow.csv", "way,speed_kmh\n1,10\n")
    command = "assign --store models --demand od.csv --scenario slow.csv -o flows.csv"
    assert "segments have a new speed" in run(f"{command} --select-link 1")
    way = pl.read_csv("flows.csv").sort("scenario_flow")["way"][-1]

    write_file(tmp_path / "models" / "closures.csv", f"way\n{way}\n")
    assert json.loads(run(f"{command} --json"))["base_closures"]["closed"] > 0
    assert way not in pl.read_csv("flows.csv")["way"]

    write_file(tmp_path / "models" / "closures.csv", "way,toll\n1,2\n")
    assert "--no-closures" in run(command, fails=True)
    assert "Closures in force" not in run(f"{command} --no-closures")
