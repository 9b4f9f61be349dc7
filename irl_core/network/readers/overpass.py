"""Download of a place or a bounding box, from the servers in osmnx's settings."""

from typing import Any

import numpy as np
import shapely

from irl_core.errors import InputError
from irl_core.network.osm_data import OMITTED_PATHS_WARNING, OsmData, Relation, Way
from irl_core.network.readers.osm import check_overpass_remark
from irl_core.network.tags.car import HIGHWAYS, PATH_HIGHWAYS, RESTRICTION_TYPES, WAY_KEYS, is_road

# What requests raises, and what a response of the wrong structure causes
_DOWNLOAD_ERRORS = (OSError, ValueError, TypeError, LookupError, AttributeError)
# Overpass sheds load with these statuses. osmnx retries the same ones, but without a limit.
_RETRIED_STATUSES = (429, 502, 504)
_MAX_RETRIES = 5
_BACKOFF_FACTOR_S = 15
_MAX_BACKOFF_S = 55


def download_place(name: str) -> OsmData:
    """Return the roads within the boundary that Nominatim finds for `name`.

    Raises InputError if there is no such boundary, or if the download fails.
    """
    import osmnx

    if not name:
        raise InputError("the name of the place is missing")
    # osmnx caches in the working directory, and only this global setting turns that off.
    use_cache = osmnx.settings.use_cache
    osmnx.settings.use_cache = False
    try:
        area = osmnx.geocode_to_gdf(name).geometry.iloc[0]
    except _DOWNLOAD_ERRORS as error:
        raise InputError(f"found no boundary for this place ({error})") from error
    finally:
        osmnx.settings.use_cache = use_cache
    return _download_area(area)


def download_box(text: str) -> OsmData:
    """Return the roads within "west,south,east,north".

    Raises InputError if `text` is not such a box, or if the download fails.
    """
    try:
        west, south, east, north = map(float, text.split(","))
    except ValueError as error:
        raise InputError("a box is four numbers: west,south,east,north") from error
    if not (-180 <= west < east <= 180 and -90 <= south < north <= 90):
        raise InputError("a box needs -180 <= west < east <= 180 and -90 <= south < north <= 90")
    return _download_area(shapely.box(west, south, east, north))


def _download_area(area: shapely.Geometry) -> OsmData:
    """Query Overpass directly, since osmnx's graphs lose the relations and most tags."""
    from osmnx import settings

    try:
        response = _send_query(_build_query(area))
        check_overpass_remark(response.get("remark", ""))
        return _parse_elements(response["elements"], area)
    except (InputError, *_DOWNLOAD_ERRORS) as error:
        raise InputError(f"the download from {settings.overpass_url} failed ({error})") from error


def _send_query(query: str) -> Any:
    """Return the JSON response. While the server is busy, wait as it asks, or else back off."""
    import requests
    from osmnx import settings
    from requests.adapters import HTTPAdapter
    from urllib3 import Retry

    retry = Retry(
        status=_MAX_RETRIES,
        connect=0,
        read=0,
        other=0,
        allowed_methods=["POST"],
        status_forcelist=_RETRIED_STATUSES,
        backoff_factor=_BACKOFF_FACTOR_S,
        backoff_max=_MAX_BACKOFF_S,
        raise_on_status=False,
    )
    memory = f"[maxsize:{settings.overpass_memory}]" if settings.overpass_memory else ""
    header = settings.overpass_settings.format(timeout=settings.requests_timeout, maxsize=memory)
    with requests.Session() as session:
        for prefix in ("http://", "https://"):
            session.mount(prefix, HTTPAdapter(max_retries=retry))
        response = session.post(
            f"{settings.overpass_url.rstrip('/')}/interpreter",
            data={"data": f"{header};{query}"},
            headers={"User-Agent": settings.http_user_agent, "Referer": settings.http_referer},
            timeout=settings.requests_timeout,
            **settings.requests_kwargs,
        )
        response.raise_for_status()
        return response.json()


def _build_query(area: shapely.Geometry) -> str:
    """https://wiki.openstreetmap.org/wiki/Overpass_API/Overpass_QL"""
    ways = ""
    # A boundary has too many vertices for a query, so its convex hull is sent.
    for hull in shapely.convex_hull(shapely.get_parts(area)):
        vertices = " ".join(f"{lat:.7f} {lon:.7f}" for lon, lat in hull.exterior.coords)
        ways += f'way["highway"~"^({"|".join(HIGHWAYS)})$"](poly:"{vertices}");'
    restrictions = f'rel(bw.roads)["type"~"^({"|".join(RESTRICTION_TYPES)})$"]'
    return f"({ways})->.roads;(.roads;node(w.roads);{restrictions};);out;"


def _parse_elements(elements: list[dict[str, Any]], area: shapely.Geometry) -> OsmData:
    """Keep the whole of each road that has a node in `area`."""
    nodes = [element for element in elements if element["type"] == "node"]
    osm_data = OsmData(
        ways=[],
        node_ids=np.array([node["id"] for node in nodes], np.int64),
        node_lat=np.array([node["lat"] for node in nodes], float),
        node_lon=np.array([node["lon"] for node in nodes], float),
        node_tags={node["id"]: node["tags"] for node in nodes if "tags" in node},
    )
    shapely.prepare(area)
    is_inside = shapely.intersects_xy(area, osm_data.node_lon, osm_data.node_lat)
    inside_ids = set(osm_data.node_ids[is_inside].tolist())
    for element in elements:
        tags = element.get("tags", {})
        if element["type"] == "relation":
            members = [
                (member["type"][0], member["ref"], member["role"]) for member in element["members"]
            ]
            osm_data.restrictions.append(Relation(members, tags))
        elif element["type"] == "way" and not inside_ids.isdisjoint(element["nodes"]):
            if is_road(tags):
                way_tags = {key: value for key, value in tags.items() if key in WAY_KEYS}
                osm_data.ways.append(Way(element["id"], element["nodes"], way_tags))
            elif tags.get("highway") in PATH_HIGHWAYS:
                osm_data.warning_counts[OMITTED_PATHS_WARNING] += 1
    return osm_data
