"""The reported interpretation, the `inspect` command, and the declaration of the options."""

import json
from dataclasses import fields

import polars as pl
import pytest
from typer.testing import CliRunner

from irl_core.errors import RoutecastError
from irl_core.ingest.options import OptionKeywords, ReadOptions
from irl_core.tables.ingest_stats import IngestStats
from routecast.api.inspection import inspect
from routecast.cli.ingest_summary import format_ingest_summary
from routecast.cli.inspect import app
from tests.support.sample_files import FIXES, LISBON_TIME
from tests.support.trip_files import read_trip_list, write_file

LOCAL_FIXES = FIXES.with_columns(zeit=LISBON_TIME.dt.strftime("%F %T"), speed=30).drop("time")


def test_the_summary_gives_roles_zone_dates_and_unused_columns(tmp_path):
    path = write_file(tmp_path, "a.csv", LOCAL_FIXES.write_csv())
    stats = IngestStats()
    read_trip_list(path, stats=stats, map_time_zone="Europe/Lisbon")
    assert list(format_ingest_summary(stats.build_summary()))[:5] == [
        f"Read 1 file ({path}), one fix per row",
        "  Columns: trip=trip_id, driver=driver_id, lat=lat, lon=lon, "
        "time=zeit (inferred from its values)",
        "  Unused columns: speed",
        "  Dates: 2013-07-13 to 2013-07-13 (UTC)",
        "  Time zone assumed: Europe/Lisbon (the map's zone; change it with --time-zone)",
    ]


def test_inspect_reports_a_skipped_file_and_takes_the_reading_flags(tmp_path):
    write_file(tmp_path, "a.csv", LOCAL_FIXES.write_csv())
    write_file(tmp_path, "sunday.csv", "")
    result = CliRunner().invoke(
        app, [str(tmp_path), "--column", "driver=", "--time-zone", "Asia/Tokyo"]
    )
    assert result.exit_code == 0
    for text in ("Unused columns: driver_id, speed", "Asia/Tokyo", "sunday.csv", "Trips: 40 read"):
        assert text in result.output


def test_the_published_summary_is_bounded_and_names_no_driver_or_path(tmp_path):
    for index in range(24):
        rows = FIXES[:2].drop("driver_id").with_columns(pl.lit(1).alias(f"extra{index}"))
        write_file(tmp_path, f"driver_id=ana/{index}.csv", rows.write_csv())
    stats = IngestStats()
    read_trip_list(tmp_path, stats=stats)
    summary = stats.build_summary(examples=False)
    assert [entry["file_count"] for entry in summary["interpretations"]] == [*[1] * 20, 4]
    published_text = json.dumps(summary) + "".join(format_ingest_summary(summary))
    assert "ana" not in published_text
    assert ".csv" not in published_text


def test_files_with_the_same_columns_share_an_entry():
    later_fixes = FIXES.with_columns(pl.col("time") + 86_400)
    (entry,) = inspect([later_fixes, FIXES])["data"]["interpretations"]
    assert entry["file_count"] == 2
    assert (entry["first_date"], entry["last_date"]) == ("2013-07-13", "2013-07-14")


def test_an_unknown_keyword_is_refused_with_a_suggestion():
    with pytest.raises(RoutecastError, match="'timezone'; expected time_zone"):
        inspect(FIXES, timezone="UTC")


def test_the_typed_keywords_are_the_public_options():
    public_names = [field.name for field in fields(ReadOptions) if field.metadata]
    assert list(OptionKeywords.__annotations__) == public_names
