"""The circumstances of a trip that may affect its route and destination."""

import math
import unicodedata
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

from irl_core.network.network import Network
from irl_core.utils.hashing import hash_text

PERIOD_COLUMN = ""  # stands for a column name where the context value is the period of the week
PERIODS = "rush hours", "weekday off-peak", "weekend daytime", "night"
HOURS_OF_WEEK = 48  # those of a weekday, and those of a weekend day
MINUTES_PER_WEEK = 7 * 24 * 60
_DAYTIME_HOURS = range(6, 22)
_RUSH_HOURS = (7, 8, 9, 16, 17, 18, 19)
_SATURDAY = 5


class TripContext(NamedTuple):
    """What is known of a trip at its departure, apart from its position."""

    hour: int | None = None  # in the map's time zone
    weekend: bool = False
    values: Mapping[str, str] = {}  # by context column
    driver: int = 0  # a result of `compute_driver_key`
    minute_of_week: int | None = None  # since Monday 00:00, in the map's time zone

    @property
    def context_values(self) -> dict[str, str]:
        """A label for each column, such as "weather=rain", and the period for `PERIOD_COLUMN`."""
        labels = {name: f"{name}={value}" for name, value in self.values.items() if name and value}
        if self.hour is not None:
            labels[PERIOD_COLUMN] = self.period
        return labels

    @property
    def period(self) -> str:
        """The item of `PERIODS` that contains the departure."""
        rush_hours, off_peak, weekend_daytime, night = PERIODS
        if self.hour not in _DAYTIME_HOURS:
            return night
        if self.weekend:
            return weekend_daytime
        return rush_hours if self.hour in _RUSH_HOURS else off_peak

    @property
    def hour_of_week(self) -> int:
        """0 to 23 on a weekday, and 24 to 47 at the weekend."""
        hour = self.hour or 0
        return hour + 24 if self.weekend else hour


def find_time_zone(network: Network) -> str:
    """Return the IANA name of the time zone at the centre of `network`."""
    from tzfpy import get_tz

    return get_tz(network.projection.lon, network.projection.lat) or "UTC"


def build_trip_context(
    departure: float, time_zone: str, values: Mapping[str, object], driver: int = 0
) -> TripContext:
    """Return the context for a `departure` in Unix seconds, which is NaN if it is unknown.

    The names and values in `values` are compared as text, regardless of letter case.
    """
    normalized_values = {
        _normalize_text(name): _normalize_text(value)
        for name, value in values.items()
        if value is not None
    }
    if math.isnan(departure):
        return TripContext(values=normalized_values, driver=driver)
    local_time = datetime.fromtimestamp(departure, ZoneInfo(time_zone))
    is_weekend = local_time.weekday() >= _SATURDAY
    minute_of_week = (local_time.weekday() * 24 + local_time.hour) * 60 + local_time.minute
    return TripContext(local_time.hour, is_weekend, normalized_values, driver, minute_of_week)


def compute_driver_key(driver: object) -> int:
    """Return the hash that is stored instead of a driver id, or 0 for an unknown driver.

    Letter case and the Unicode normal form do not affect it.
    """
    if driver is None:
        return 0
    return hash_text(_normalize_text(unicodedata.normalize("NFC", str(driver))))


def compute_driver_key_variants(driver: object) -> set[int]:
    """Return every key under which a store may know `driver`. It is empty for a blank id.

    A format 1 store hashed an id as it was read: in any normal form, and with the non-ASCII
    bytes of a Windows-1252 file as backslash escapes.
    """
    text = "" if driver is None else str(driver)
    spellings = {text}
    if not text.isascii():
        composed = unicodedata.normalize("NFC", text)
        spellings |= {composed, unicodedata.normalize("NFD", text)}
        for cased in (composed, composed.lower(), composed.upper(), composed.title()):
            encoded = cased.encode("cp1252", "backslashreplace")
            spellings.add(encoded.decode("utf-8", "backslashreplace"))
    return {hash_text(_normalize_text(spelling)) for spelling in spellings} - {0}


def _normalize_text(value: object) -> str:
    """The suffix goes because a column of integers with gaps is often saved as floats."""
    return str(value).strip().casefold().removesuffix(".0")
