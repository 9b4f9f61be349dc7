"""Turn restrictions."""

import random
from itertools import pairwise

import numpy as np
import pytest

from irl_core.network.export import segment_graph
from irl_core.network.readers.load import load_network
from tests.support.drawing import draw_map
from tests.support.network_comparison import get_ignored_restrictions

CROSS = """
    n
w   x   e
    s
"""
CROSS_WAYS = ["wx", "xe", "nx", "xs"]
GRID = """
a   b   c
d   e   f
g   h   i
"""
GRID_WAYS = ["ab", "bc", "de", "ef", "gh", "hi", "ad", "dg", "be", "eh", "cf", "fi"]
NO_LEFT_TURN = {"restriction": "no_left_turn"}


def list_legal_exits(drawn, start="w"):
    return "".join(end for end in "nesw" if drawn.is_legal(f"{start}x{end}"))


@pytest.mark.parametrize(
    ("kind", "to_way", "expected"),
    [
        ("no_left_turn", "nx", "esw"),
        ("only_straight_on", "xe", "e"),
        ("no_u_turn", "wx", "nes"),
        ("no_left_turn", "wx", "nes"),
        ("only_u_turn", "wx", "w"),
        (NO_LEFT_TURN | {"except": "bicycle;psv"}, "nx", "esw"),
        (NO_LEFT_TURN | {"restriction:conditional": "none @ (Su 08:00-10:00)"}, "nx", "esw"),
        ({"restriction:motorcar": "no_left_turn"}, "nx", "esw"),
        (NO_LEFT_TURN | {"type": "restriction:motorcar"}, "nx", "esw"),
    ],
)
def test_a_via_node_restriction_is_obeyed(kind, to_way, expected):
    drawn = draw_map(CROSS, CROSS_WAYS, [(kind, "wx", "x", to_way)])
    assert list_legal_exits(drawn) == expected
    assert list_legal_exits(drawn, "s") == "nesw"
    assert drawn.network.summary["restrictions_obeyed"] == 1


@pytest.mark.parametrize(
    ("restriction", "reason"),
    [
        ((NO_LEFT_TURN | {"except": "psv; motorcar"}, "wx", "x", "nx"), "cars are excepted"),
        (({"restriction:hgv": "no_left_turn"}, "wx", "x", "nx"), "not for cars"),
        (({"restriction:conditional": "no_left_turn @ Mo"}, "wx", "x", "nx"), "only at certain"),
        ((NO_LEFT_TURN | {"hour_on": "7"}, "wx", "x", "nx"), "only at certain"),
        (("no_right_turn_on_red", "wx", "x", "xs"), "only at certain"),
        (("give_way", "wx", "x", "nx"), "of an unknown kind"),
        (("no_left_turn", "wx", [], "nx"), "its from, via or to is missing"),
        (("only_straight_on", "wx", "x", "wx"), "its from, via or to is missing or malformed"),
        (("only_left_turn", "wx", "x", "gone"), "a member is no road on this map"),
        (("no_left_turn", "wx", "e", "nx"), "its members don't meet"),
    ],
)
def test_what_cannot_be_modelled_is_counted(restriction, reason):
    drawn = draw_map(CROSS, CROSS_WAYS, [restriction])
    assert list_legal_exits(drawn) == "nesw"
    assert drawn.network.summary["restrictions_obeyed"] == 0
    [(message, restriction_count)] = get_ignored_restrictions(drawn.network).items()
    assert message.startswith(reason)
    assert restriction_count == 1


@pytest.mark.parametrize(
    ("restriction", "reason"),
    [
        (("no_u_turn", "ab", "b", "ab"), "its turn goes against a one-way"),
        (("no_u_turn", "de", ["be"], "ab"), "its turn goes against a one-way"),
        (("no_u_turn", "ab", ["be", "fi"], "hi"), "its members don't meet at a junction"),
    ],
)
def test_reasons_distinguish_one_ways_from_gaps(restriction, reason):
    ways = {name: {} for name in GRID_WAYS} | {"ab": {"oneway": "yes"}}
    assert get_ignored_restrictions(draw_map(GRID, ways, [restriction]).network) == {reason: 1}


def test_an_unsplit_way_is_obeyed_only_where_its_side_is_clear():
    restrictions = [("no_left_turn", "wxe", "x", "nx")]
    ambiguous_map = draw_map(CROSS, ["wxe", "nx"], restrictions)
    assert get_ignored_restrictions(ambiguous_map.network) == {
        "its members fit more than one turn": 1
    }
    assert not draw_map(CROSS, {"wxe": {"oneway": "yes"}, "nx": {}}, restrictions).is_legal("wxn")


def test_no_u_turn_on_an_unsplit_way_allows_continuing():
    drawn = draw_map(CROSS, ["wxe", "nxs"], [("no_u_turn", "wxe", "x", "wxe")])
    assert (list_legal_exits(drawn), list_legal_exits(drawn, "e")) == ("nes", "nsw")


def test_a_via_way_restriction_applies_only_after_its_from_way():
    drawn = draw_map(GRID, GRID_WAYS, [("no_u_turn", "ab", ["be"], "de")])
    assert not drawn.is_legal("abed")
    assert all(map(drawn.is_legal, ["cbed", "abef", "abeh", "deba"]))
    network = drawn.network
    via_segment = drawn.segment("be")
    states, indices = network.get_states(np.array([drawn.segment("ab"), via_segment]))
    assert states.tolist() == [drawn.segment("ab"), via_segment, network.segment_count]
    assert indices.tolist() == [0, 1, 1]


def test_only_via_a_way_with_a_junction_on_it():
    ways = ["ab", "beh", "de", "gh", "hi", "bc"]
    drawn = draw_map(GRID, ways, [("only_left_turn", "ab", ["beh"], "hi")])
    assert all(map(drawn.is_legal, ["abehi", "cbehg", "cbed"]))
    assert not any(map(drawn.is_legal, ["abc", "abed", "abehg"]))


def get_street_name(start, end):
    return "".join(sorted(start + end))


def list_neighbours(node):
    return [street.replace(node, "") for street in GRID_WAYS if node in street]


def generate_rules(rng):
    """Return pairs of "no" or "only" and a walk. Most walks overlap an earlier one."""
    rules = []
    while len(rules) < 7:
        walk = rng.choice(rules)[1][rng.randrange(2) :][: rng.randint(2, 4)] if rules else "d"
        node_count = rng.randint(3, 6)
        while len(walk) < node_count:
            unvisited = [node for node in list_neighbours(walk[-1]) if node not in walk]
            if not unvisited:
                break
            walk += rng.choice(unvisited)
        if len(walk) > 2:
            rules.append((rng.choice(["no", "no", "no", "only"]), walk))
    return rules


def violates_rule(walk, rules):
    """Return whether the last step does. Where `only` rules diverge, each may be followed."""
    only_paths = [path for kind, path in rules if kind == "only"]
    return any(kind == "no" and walk.endswith(path) for kind, path in rules) or any(
        any(path.startswith(suffix[:-1]) and len(path) >= len(suffix) for path in only_paths)
        and not any(path.startswith(suffix) for path in only_paths)
        for suffix in (walk[start:] for start in range(len(walk) - 2))
    )


@pytest.mark.parametrize("seed", range(40))
def test_overlapping_restrictions_against_brute_force(seed):
    rules = generate_rules(random.Random(seed))
    relations = []
    for kind, path in rules:
        from_way, *via_ways, to_way = (get_street_name(*pair) for pair in pairwise(path))
        relations.append((f"{kind}_straight_on", from_way, via_ways or path[1], to_way))
    drawn = draw_map(GRID, GRID_WAYS, relations)
    network = drawn.network
    turns = network.turns
    assert network.summary["restrictions_obeyed"] == len(rules)

    walks = [(drawn.format_route([segment]), segment) for segment in range(network.segment_count)]
    expected = [walk for walk, _ in walks]
    reached_states = {state for _, state in walks}
    for _ in range(5):
        extended_walks = (walk + node for walk in expected for node in list_neighbours(walk[-1]))
        expected = [walk for walk in extended_walks if not violates_rule(walk, rules)]
        walks = [
            (walk + chr(network.segments.to_node[turns.state_segment[head]]), head)
            for walk, state in walks
            for head in turns.head[turns.first_out[state] : turns.first_out[state + 1]]
        ]
        assert sorted(walk for walk, _ in walks) == sorted(expected)
        reached_states |= {state for _, state in walks}
    assert len(reached_states) == network.state_count
    np.testing.assert_equal(load_network(segment_graph(network)).turns, turns)
