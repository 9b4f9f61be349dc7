"""Access tags: https://wiki.openstreetmap.org/wiki/Key:access"""

from irl_core.network.osm_data import Tags

CAR_MODES = ("motorcar", "motor_vehicle", "vehicle")  # most specific first
TRANSIT_MODES = ("bus", "psv", "taxi")
OPEN_ACCESS = frozenset({"yes", "permissive", "designated", "official", "unknown"})
LOCAL_ACCESS = frozenset({"destination", "delivery", "customers", "discouraged"})
# Key suffixes for travel along and against the order of a way's nodes
DIRECTION_SUFFIXES = (":forward", ":backward")


def get_car_access(tags: Tags, suffix: str = "") -> set[str]:
    """Return the values of the most specific access tag for cars; empty if there is none.

    `suffix` is one of `DIRECTION_SUFFIXES`, or empty to ignore directional tags.
    """
    for mode in (*CAR_MODES, "access"):
        for key in (mode + suffix, mode):
            if tags.get(key):
                return {value.strip() for value in tags[key].split(";")}
    return set()
