"""What a GMNS link's `allowed_uses` and `facility_type` mean for a car, as OSM tags."""

import re
from collections.abc import Mapping

import numpy as np
import polars as pl

from irl_core.network.osm_data import Tags
from irl_core.network.tags.car import PATH_HIGHWAYS, is_road
from irl_core.tables.attribute_table import AttributeTable

# The uses of each OSM `access` value, in order of precedence. GMNS prescribes no list.
_USES_BY_ACCESS = {
    "yes": "all any auto autos automobile car cars drive sov vehicle vehicles motor_vehicle",
    "psv": "bus buses transit taxi tnc",
    "private": "truck trucks freight hgv motorcycle emergency",
    "no": "walk pedestrian ped foot bike bicycle scooter wheelchair rail railway train tram "
    "light_rail lrt subway ferry aeroway parking shoulder none",
}
_ACCESS_BY_USE = {use: access for access, uses in _USES_BY_ACCESS.items() for use in uses.split()}
_HIGH_OCCUPANCY_USE = re.compile(r"hov\d?\+?")
_HIGHWAY_BY_FACILITY_TYPE = {
    "freeway": "motorway",
    "interstate": "motorway",
    "expressway": "trunk",
    "highway": "trunk",
    "ramp": "motorway_link",
    "on_ramp": "motorway_link",
    "off_ramp": "motorway_link",
    "arterial": "primary",
    "principal_arterial": "primary",
    "major_arterial": "primary",
    "minor_arterial": "secondary",
    "collector": "tertiary",
    "major_collector": "tertiary",
    "local": "residential",
}
_PATH_FACILITY_TYPES = PATH_HIGHWAYS | {
    *("bikeway", "bike_path", "cycletrack", "cycle_track", "shared_use_path", "trail"),
    *("sidewalk", "crosswalk", "walkway", "footpath", "stairs", "rail", "railway"),
}

type UseGroups = Mapping[str, list[str]]  # the uses in each group of `use_group.csv`


def split_uses(text: str) -> list[str]:
    """Return the uses in a list such as "WALK, BIKE", in snake case."""
    return [_to_snake_case(use) for use in re.split(r"[,;|]", text) if use.strip()]


def parse_allowed_uses(table: AttributeTable, groups: UseGroups) -> list[str | None]:
    """Return an OSM `access` value for each row, or None where `allowed_uses` is empty.

    Raises InputError if an unknown use could decide whether cars are allowed.
    """
    if "allowed_uses" not in table:
        return [None] * len(table.rows)
    # `get_strings` reads "none" as an empty cell, which would allow all uses.
    is_none = table.rows["allowed_uses"].cast(pl.String).str.contains(r"(?i)^\s*none\s*$")
    texts = np.where(is_none.fill_null(False), "none", table.get_strings("allowed_uses")).tolist()
    access_by_text: dict[str, str | None] = {}
    for text in dict.fromkeys(texts):
        uses = _expand_groups(split_uses(text), groups)
        access_by_use = {use: _get_access(use) for use in sorted(uses)}
        values = set(access_by_use.values())
        unknown_uses = [use for use, access in access_by_use.items() if access is None]
        if unknown_uses and "yes" not in values:
            table.raise_for_rows(
                np.array(texts) == text,
                f"the use {unknown_uses[0][:40]!r} is unknown; define it in use_group.csv as a "
                "group of uses such as auto, bus, truck, bike or walk",
            )
        access_by_text[text] = next(
            (access for access in _USES_BY_ACCESS if access in values), None
        )
    return [access_by_text[text] for text in texts]


def build_link_tags(facility_type: str, access: str | None) -> Tags | None:
    """Return a link's `highway` and `access` tags, or None if it is not for motor vehicles."""
    facility_type = _to_snake_case(facility_type)
    if access == "no" or (access is None and facility_type in _PATH_FACILITY_TYPES):
        return None
    highway = _HIGHWAY_BY_FACILITY_TYPE.get(facility_type, facility_type)
    tags = {"highway": highway if is_road({"highway": highway}) else "road"}
    return tags | {"access": access} if access else tags


def _get_access(use: str) -> str | None:
    return "yes" if _HIGH_OCCUPANCY_USE.fullmatch(use) else _ACCESS_BY_USE.get(use)


def _expand_groups(names: list[str], groups: UseGroups) -> set[str]:
    """Return the uses in `names`, in which groups may be nested. A known car use is kept."""
    visited = set(names)
    queue = list(names)
    for name in queue:  # the loop appends to `queue`
        members = set(groups.get(name, ())) - visited
        visited |= members
        queue += members
    return {name for name in visited if name not in groups or _get_access(name) == "yes"}


def _to_snake_case(text: str) -> str:
    return "_".join(text.casefold().replace("-", " ").split())
