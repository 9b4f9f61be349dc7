"""Directories, archives and pipes, and the report of skipped files."""

import gzip
import io
import json
import os
import sys
import threading
import zipfile

import polars as pl
import pytest

from irl_core.errors import InputError
from irl_core.tables import files
from irl_core.tables.ingest_stats import IngestStats
from tests.support.table_files import (
    FIXES,
    FIXES_CSV,
    build_workbook,
    open_readers,
    read_frame,
    read_rows,
    write_file,
)


def build_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_parquet():
    buffer = io.BytesIO()
    pl.DataFrame(FIXES).write_parquet(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize("container", ["export", "export.zip"])
def test_unused_files_are_reported_but_markers_are_not(tmp_path, container):
    contents = {
        "day1.csv": FIXES_CSV,
        "part-00001": FIXES_CSV,
        "sunday.csv": "",
        "monday.json.gz": gzip.compress(b" \n"),
        "notes.txt": "x",
        "photo.jpg": "x",
        "_old/day0.csv": FIXES_CSV,
        "_SUCCESS": "",
        ".day1.csv.crc": "x",
        "day1.csv.crc": "x",
    }
    path = tmp_path / container
    if path.suffix:
        write_file(path, build_zip(contents))
    else:
        for name, content in contents.items():
            write_file(path / name, content)
    stats = IngestStats()
    assert read_rows(path, stats=stats) == FIXES * 2
    reasons = {
        name.removeprefix(f"{path}/"): reason
        for reason, names in stats.skipped_files.items()
        for name in names
    }
    assert reasons.keys() == {
        "sunday.csv",
        "monday.json.gz",
        "notes.txt",
        "photo.jpg",
        "_old/day0.csv",
    }
    assert reasons["sunday.csv"] == "the file is empty"


def test_an_empty_file_alone_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.parquet: the file is empty"):
        open_readers(write_file(tmp_path / "a.parquet", ""))


def test_raw_logs_in_an_archive_can_be_read_together(tmp_path):
    members = {"cabs/a.txt": "1 2\n3 4\n", "cabs/b.txt": "5 6\n", "README.txt": "Two cabs"}
    path = write_file(tmp_path / "cabs.zip", build_zip(members))
    readers = open_readers(path, allow_headerless=True)
    assert [(reader.path, reader.member) for reader in readers] == [
        (path, "cabs/a.txt"),
        (path, "cabs/b.txt"),
    ]
    assert [read_frame(reader)["2"].to_list() for reader in readers] == [["2", "4"], ["6"]]


PIPED_CONTENTS = {
    "csv": FIXES_CSV.encode,
    "gzip": lambda: gzip.compress(FIXES_CSV.encode()),
    "json": lambda: json.dumps(FIXES).encode(),
    "parquet": build_parquet,
    "zip": lambda: build_zip({"a.csv": FIXES_CSV}),
    "xlsx": lambda: build_workbook({"A": [list(FIXES[0]), *(row.values() for row in FIXES)]}),
}


@pytest.mark.parametrize("file_type", PIPED_CONTENTS)
def test_standard_input_is_read(monkeypatch, file_type):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(PIPED_CONTENTS[file_type]())))
    assert read_rows("-") == FIXES


def test_a_named_pipe_can_be_read_twice(tmp_path):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    writer = threading.Thread(target=write_file, args=(path, FIXES_CSV), daemon=True)
    writer.start()
    [reader] = open_readers(path)
    writer.join()
    assert [read_frame(reader)["driver"].to_list() for _ in range(2)] == [["João", "Ana"]] * 2


def test_a_pipe_without_a_writer_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PIPE_WRITER_TIMEOUT_S", 0.01)
    os.mkfifo(tmp_path / "pipe.csv")
    with pytest.raises(InputError, match="no program wrote"):
        open_readers(tmp_path / "pipe.csv")


def test_a_summary_without_examples_names_no_file():
    stats = IngestStats(interpretations=[{"file": f"ana{day}.csv", "zone": "UTC"} for day in "12"])
    stats.record_skipped_file("ana3.csv", "the file is empty")
    stats.record_dropped("rows", "no time", ["ana1.csv line 2"])
    assert stats.build_summary()["skipped_files"][0]["examples"] == ["ana3.csv"]
    summary = stats.build_summary(examples=False)
    assert "ana" not in json.dumps(summary)
    assert summary["interpretations"] == [{"zone": "UTC"}]
    assert summary["skipped_files"] == [{"reason": "the file is empty", "count": 1}]
