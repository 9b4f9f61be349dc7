import pytest

from routecast.cli.advice import convert_keywords_to_flags


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ('give `time_zone="Europe/Lisbon"`', "give --time-zone Europe/Lisbon"),
        ("give `crs=...` or `polyline_precision=6`", "give --crs or --polyline-precision 6"),
        ('`columns={"lat": "NAME", "lon": 2}`', "--column lat=NAME --column lon=2"),
        ("pass `force=True`", "pass --force"),
        ("the column `lat` is empty", "the column `lat` is empty"),
    ],
)
def test_python_keywords_become_flags(message, expected):
    assert convert_keywords_to_flags(message) == expected
