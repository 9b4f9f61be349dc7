"""Measures the CPU time and memory needed to read Porto's trips once and ten times.

Run it as `python -m tests.support.measure_reading`.
"""

import gzip
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl

from tests.support.shared_data import DATA

PORTO_TRIPS = DATA / "porto" / "train.csv.gz"
# Each file is read in a new process. Unlike `getrusage`, VmHWM excludes the parent's peak.
READER_SCRIPT = """
import re, sys, time
from irl_core.ingest.read import IngestStats, ReadOptions, read_trips
start_time = time.process_time()
for batch in read_trips(sys.argv[1:], ReadOptions(), IngestStats()): pass
peak_kib = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(f"{time.process_time() - start_time:.2f} s of CPU time, {peak_kib >> 10} MiB")
"""


def build_layouts(copy_count):
    """Return `copy_count` copies of the trips, with distinct ids, in three layouts by file name."""
    porto = pl.read_csv(PORTO_TRIPS, infer_schema=False)
    porto = porto.with_columns(pl.col("TAXI_ID").fill_null("0"))
    trips = pl.concat(
        porto.with_columns(pl.col("^.*_ID$") + f"-{index}") for index in range(copy_count)
    )
    points = pl.col("POLYLINE").str.json_decode(pl.List(pl.List(pl.Float64)))
    fixes = trips.with_columns(points, fix_index=pl.int_ranges(points.list.len()))
    fixes = fixes.explode("POLYLINE", "fix_index").select(
        "TRIP_ID",
        "TAXI_ID",
        lat=pl.col("POLYLINE").list.last(),
        lon=pl.col("POLYLINE").list.first(),
        time=pl.from_epoch(pl.col("TIMESTAMP").cast(pl.Int64) + 15 * pl.col("fix_index")),
    )
    fixes = fixes.sort("time", descending=True)
    return {"trips.csv.gz": trips, "fixes.csv.gz": fixes, "days.parquet": fixes.drop("TRIP_ID")}


def main():
    with tempfile.TemporaryDirectory() as directory:
        for copy_count in (1, 10):
            for name, rows in build_layouts(copy_count).items():
                path = Path(directory, name)
                if path.suffix == ".gz":
                    path.write_bytes(gzip.compress(rows.write_csv().encode(), 1))
                else:
                    rows.write_parquet(path)
                print(f"{name} x{copy_count}: ", end="", flush=True)
                subprocess.run([sys.executable, "-c", READER_SCRIPT, path], check=True)


if __name__ == "__main__":
    main()
