"""Parsing of speed limits: https://wiki.openstreetmap.org/wiki/Key:maxspeed"""

import re

MIN_SPEED_KMH = 1
MAX_SPEED_KMH = 300

_MPH = 1.609344
_KMH_PER_UNIT = {"": 1.0, "km/h": 1.0, "kmh": 1.0, "kph": 1.0, "mph": _MPH, "knots": 1.852}
_MPH_COUNTRIES = {"gb", "uk", "us"}
_NUMBER_AND_UNIT = re.compile(r"(?:zone)?(\d+(?:\.\d+)?) *([a-z/]*)")
# Implicit limits, as in "RO:urban", by road type
_DEFAULT_IMPLICIT_KMH = {
    "none": 130,
    "walk": 7,
    "living_street": 10,
    "bicycle_road": 30,
    "urban": 50,
    "rural": 90,
    "trunk": 100,
    "expressway": 120,
    "motorway": 130,
    "nsl_restricted": 30 * _MPH,
    "nsl_single": 60 * _MPH,
    "nsl_dual": 70 * _MPH,
}
# The countries that differ from the default, by road type and limit in km/h
_COUNTRIES_BY_IMPLICIT_KMH: dict[str, dict[float, str]] = {
    "living_street": {20: "lv ru"},
    "urban": {30: "be-bru", 40: "ph", 60: "by ru za"},
    "rural": {70: "be-bru be-vlg", 80: "ca-on ch dk fr nl no ph rs", 100: "at de uz za"},
    "motorway": {
        100: "ph",
        110: "by no ru uz",
        70 * _MPH: "gb uk",
        120: "be ch pt",
        140: "bg pl",
    },
}


def parse_speed(text: str) -> float | None:
    """Return a `maxspeed` value in km/h, or None if unreadable. A list gives its mean."""
    parsed = [_parse_single_speed(part.strip()) for part in re.split("[;|]", text.lower())]
    speeds = [kmh for kmh in parsed if kmh is not None]
    return sum(speeds) / len(speeds) if speeds else None


def _parse_single_speed(text: str) -> float | None:
    country = text.partition(":")[0]
    value = text.rpartition(":")[2]
    if match := _NUMBER_AND_UNIT.fullmatch(value):
        unit = match[2] or ("mph" if country in _MPH_COUNTRIES else "")
        kmh = float(match[1]) * _KMH_PER_UNIT.get(unit, 0)
        return kmh if MIN_SPEED_KMH <= kmh <= MAX_SPEED_KMH else None
    for kmh, countries in _COUNTRIES_BY_IMPLICIT_KMH.get(value, {}).items():
        if country in countries.split():
            return kmh
    return _DEFAULT_IMPLICIT_KMH.get(value)
