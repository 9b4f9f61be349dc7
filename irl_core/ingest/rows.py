"""Conversion of a table's rows to typed fixes. Unusable rows are recorded and dropped."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import chain

import numpy as np
import polars as pl

from irl_core.errors import InputError
from irl_core.ingest import coordinates, time_format
from irl_core.ingest.columns import assign_roles, find_unused_columns, get_context_alias
from irl_core.ingest.fix_times import compute_fix_times
from irl_core.ingest.geometries import parse_coordinate_columns, parse_geometries
from irl_core.ingest.options import DateOrder, ReadOptions
from irl_core.ingest.roles import ROLES, STEP_ROLES
from irl_core.ingest.table_files import FILE_INDEX_SHIFT, TableFile, TripTable
from irl_core.ingest.time_inference import infer_time_roles, needs_time_inference
from irl_core.ingest.timestamps import TimestampParser, combine_date_and_time
from irl_core.tables import limits
from irl_core.tables.ingest_stats import IngestStats
from irl_core.tables.parsing import (
    cast_to_text,
    explode_lists,
    keep_where,
    normalize_name,
    parse_numbers,
    parse_occupancy,
)
from irl_core.utils.arrays import Ints

_PORTO_INTERVAL_SECONDS = 15.0  # by the definition of the data set's publisher
_ROUNDED_ID_PATTERN = r"^\d[.,]\d+[eE]\+?\d\d$"  # a long integer, after a spreadsheet or a float
_STEP_ID_PATTERN = r"""[^\s,;|\[\](){}"']+"""
_MILLISECONDS_NAME_PATTERN = r"(?i)[\W_]ms\W?$"


class RowReader:
    """Reads those files of a table that have the same columns.

    Attributes:
        roles: The index in `columns` for each role and context alias.
        inferred_roles: The roles that were assigned by a column's values rather than its name.
        step_role: "segments" or "nodes" for trips that are already matched, else None.
    """

    def __init__(
        self,
        table: TripTable,
        files: Sequence[TableFile],
        options: ReadOptions,
        map_time_zone: str | None,
    ) -> None:
        """Assign the roles, and check a sample of the rows.

        Raises:
            InputError: The columns are missing or ambiguous, or the sample's values are unusable.
        """
        self.files = files
        self.columns = files[0].columns
        self.roles = assign_roles(files[0], options)
        self.inferred_roles: list[str] = []
        self.step_role = next((role for role in STEP_ROLES if role in self.roles), None)
        self._table = table
        self._options = options
        file_crs = files[0].reader.crs if "geometry" in self.roles else None
        self._transformer = coordinates.create_transformer(
            options.crs or file_crs, files[0].reader.name
        )
        self.restart_reading()
        if len(self._sample):
            sample_points = self._parse_points(self._sample)
            self._validate_positions(sample_points)
            self._infer_time_roles(has_point_rows=(sample_points["form"] == "point").any())
        time_columns = [self.columns[index] for index in self._time_roles.values()]
        self.time_zone = time_format.choose_time_zone(
            files[0].reader, time_columns, map_time_zone, options
        )
        self.timestamp_parser = self._create_timestamp_parser()

    @cached_property
    def has_trip_ids(self) -> bool:
        """Whether rows of one fix name their trip. A bare `id` that never repeats numbers rows."""
        if self._get_column_name("trip") == "id" and "trip" not in self._options.columns:
            ids = self._sample.get_column("trip", default=pl.Series())
            return cast_to_text(ids).drop_nulls().is_duplicated().any()
        return "trip" in self.roles

    @property
    def unused_columns(self) -> list[int]:
        return find_unused_columns(self.files[0], self.roles)

    @property
    def candidate_columns(self) -> list[int]:
        """The columns that could fill an empty role: the unused ones, and those of the context."""
        return find_unused_columns(self.files[0], self._named_roles)

    def add_inferred_roles(self, roles: Mapping[str, int]) -> None:
        """Assign further roles, and restart reading."""
        self.roles |= roles
        self.inferred_roles += roles
        self.restart_reading()

    def restart_reading(self) -> None:
        """Make the next `read_fixes` start from the first row."""
        chunks = self.read_chunks(dict(self.roles))
        first_chunks = _take_sample_chunks(chunks)
        self._sample = _concatenate_sample(first_chunks)
        self._chunks = chain(first_chunks, chunks)

    def read_chunks(self, column_indices: Mapping[str, int]) -> Iterator[pl.DataFrame]:
        """Yield the unparsed chunks of all files; see `TableFile.read_chunks`."""
        for file in self.files:
            yield from file.read_chunks(column_indices)

    def read_fixes(self, stats: IngestStats) -> Iterator[pl.DataFrame]:
        """Yield frames with a row for each fix, or for each step of a matched trip.

        `is_trip_row` marks the fixes of a row that holds a whole trip, and `starts_trip` the first
        of them. Rows with different `group_number` never belong to one trip.
        """
        for chunk in self._chunks:
            stats.read_counts["rows"] += len(chunk)
            yield self._convert_chunk(chunk, stats)

    @property
    def _named_roles(self) -> dict[str, int]:
        return {role: index for role, index in self.roles.items() if role in ROLES}

    @property
    def _time_roles(self) -> dict[str, int]:
        return {role: self.roles[role] for role in ("time", "date") if role in self.roles}

    def _get_column_name(self, role: str) -> str | None:
        return normalize_name(self.columns[self.roles[role]]) if role in self.roles else None

    def _validate_positions(self, points: pl.DataFrame) -> None:
        result = None if self.step_role else coordinates.diagnose_range(points, self._options)
        if result:
            row_index, diagnosis = result
            location = self._table.format_location(self._sample, row_index)
            raise InputError(
                f"{location}: the positions are outside the range of degrees: {diagnosis}"
            )

    def _infer_time_roles(self, *, has_point_rows: bool) -> None:
        file = self.files[0]
        if not self.candidate_columns or not needs_time_inference(
            file, self.roles, self._sample, has_point_rows=has_point_rows
        ):
            return
        indices = [*self.candidate_columns, *self._time_roles.values()]
        chunks = self.read_chunks({str(index): index for index in indices})
        sample = _concatenate_sample(_take_sample_chunks(chunks))
        samples = {index: sample[str(index)] for index in indices}
        roles = infer_time_roles(
            file, self._named_roles, samples, self._options, has_point_rows=has_point_rows
        )
        if roles:
            self.add_inferred_roles(roles)

    def _create_timestamp_parser(self) -> TimestampParser:
        @cache
        def get_date_order() -> DateOrder:
            return self._options.date_order or time_format.infer_date_order(
                self._table, self.read_chunks(self._time_roles)
            )

        parser = TimestampParser(self.time_zone.name, get_date_order)
        if "time" in self.roles:
            name = self.columns[self.roles["time"]]
            parser.is_milliseconds = re.search(_MILLISECONDS_NAME_PATTERN, name) is not None
        if self._time_roles and len(self._sample):
            parser.digit_format = time_format.analyze_time_sample(
                combine_date_and_time(self._sample),
                self._table.format_location(self._sample),
                self._options,
            )
        return parser

    def _parse_points(self, chunk: pl.DataFrame) -> pl.DataFrame:
        if self.step_role:
            text = cast_to_text(chunk[self.step_role])
            steps = explode_lists(text.str.extract_all(_STEP_ID_PATTERN))
            is_single_step = text.str.contains(f"^{_STEP_ID_PATTERN}$").gather(steps["index"])
            form = pl.when(is_single_step).then(pl.lit("point")).otherwise(pl.lit("list"))
            return steps.rename({"item": self.step_role}).with_columns(form=form)
        if "geometry" in self.roles:
            points = parse_geometries(chunk["geometry"], self._options.polyline_precision)
            if self._options.crs:
                return coordinates.transform_points(points.drop("srid"), self._transformer)
            file_name = self.files[0].reader.name
            points = coordinates.transform_points_by_srid(points, self._transformer, file_name)
            return points.drop("srid")
        points = parse_coordinate_columns(chunk["lon"], chunk["lat"])
        for axis, role in (("x", "lon"), ("y", "lat")):
            scale = coordinates.get_coordinate_scale(self.columns[self.roles[role]], self._options)
            if scale != 1:
                # NumPy divides exactly; Polars multiplies by the rounded reciprocal.
                degrees = pl.Series(axis, points[axis].to_numpy() / scale, nan_to_null=True)
                points = points.with_columns(degrees)
        return coordinates.transform_points(points, self._transformer)

    def _convert_chunk(self, chunk: pl.DataFrame, stats: IngestStats) -> pl.DataFrame:
        points = self._parse_points(chunk)

        def count_points(condition: pl.Expr) -> Ints:
            row_indices = points.select(pl.col("index").filter(condition))["index"]
            return np.bincount(row_indices.to_numpy(), minlength=len(chunk))

        point_counts = np.bincount(points["index"].to_numpy(), minlength=len(chunk))
        longest_row = int(point_counts.argmax())
        location = self._table.format_location(chunk, longest_row)
        limits.check_fix_count(location, int(point_counts[longest_row]))
        rows = self._parse_attributes(
            chunk, pl.Series(count_points(pl.col("form") == "point") == 0)
        )

        has_null = count_points(pl.any_horizontal(pl.all().is_null())) > 0
        drop_masks = {
            "the row has no position that can be read": pl.Series(has_null | (point_counts == 0))
        }
        if not self.step_role:
            is_outside = count_points(~coordinates.IS_IN_RANGE) > 0
            drop_masks["a position is outside the range of degrees"] = pl.Series(is_outside)
        drop_masks |= self._find_invalid_attributes(rows)

        if self._time_roles:
            fix_times = compute_fix_times(
                combine_date_and_time(chunk),
                points,
                point_counts,
                self.timestamp_parser,
                self._build_interval_expression(),
            )
            rows = rows.with_columns(departure=fix_times.departures)
            points = points.with_columns(time=fix_times.times)
            drop_masks |= fix_times.drop_masks
        else:
            rows = rows.with_columns(departure=pl.lit(None, pl.Float64))
            points = points.with_columns(time=pl.lit(None, pl.Float64))

        is_valid = self._record_dropped_rows(chunk, drop_masks, stats)
        points = points.filter(is_valid.gather(points["index"]))
        points = points.with_columns(starts_trip=pl.col("index").is_first_distinct())
        points = points.rename({"x": "lon", "y": "lat"}, strict=False)
        # A column without values is cheaper to create again than to gather for each point.
        null_columns = {
            column.name: pl.lit(None, column.dtype) for column in rows if not column.count()
        }
        fixes = rows.drop(null_columns)[points["index"]].with_columns(**null_columns)
        fixes = fixes.select(rows.columns)
        return fixes.hstack(points.drop("index", "form"))

    def _parse_attributes(self, chunk: pl.DataFrame, is_trip_row: pl.Series) -> pl.DataFrame:
        def get_cells(role: str) -> pl.Series:
            return chunk[role] if role in chunk else pl.Series(dtype=pl.String).clear(len(chunk))

        file = self._table.files[chunk["file_index"][0]]
        trip_ids = cast_to_text(get_cells("trip"))
        if not is_trip_row.all() and not self.has_trip_ids:
            trip_ids = keep_where(trip_ids, is_trip_row)
        if is_trip_row.any():
            location_ids = f"{file.base_name}#" + chunk["row_number"].cast(pl.String)
            trip_ids = trip_ids.fill_null(keep_where(location_ids, is_trip_row))
        # Devices write 0 or -1 for an unknown accuracy, and -1 for an unknown heading.
        accuracy = parse_numbers(get_cells("accuracy"))
        heading = parse_numbers(get_cells("heading"))
        context_aliases = map(get_context_alias, range(len(self._options.context)))
        text_roles = ("driver", "vehicle", *context_aliases)
        return chunk.select(
            "file_index",
            "row_number",
            "row",
            group_number=self._build_group_expression(chunk, file),
            is_trip_row=is_trip_row,
            trip=trip_ids,
            accuracy=keep_where(accuracy, accuracy > 0),
            heading=keep_where(heading, heading.is_between(0, 360) & ~is_trip_row) % 360,
            occupied=parse_occupancy(chunk["occupied"]) if "occupied" in chunk else pl.lit(True),
            **{role: cast_to_text(get_cells(role)) for role in text_roles},
        )

    def _build_group_expression(self, chunk: pl.DataFrame, file: TableFile) -> pl.Expr:
        # Without times, nothing shows that rows in two partition directories are one trip.
        default_group = pl.lit(0 if self._time_roles else -file.directory_index, pl.Int64)
        if "group_number" not in chunk:
            return default_group
        # A format's own groups, such as GPX tracks, are numbered from 1 in each file.
        group = pl.col("group_number").cast(pl.Int64)
        group_offset = file.index << FILE_INDEX_SHIFT
        return pl.when(group > 0).then(group + group_offset).otherwise(default_group)

    def _find_invalid_attributes(self, rows: pl.DataFrame) -> dict[str, pl.Series]:
        is_point_row = ~rows["is_trip_row"]
        if is_point_row.any() and self.has_trip_ids:
            is_rounded = is_point_row & rows["trip"].str.contains(_ROUNDED_ID_PATTERN)
            return {
                "the row has no trip id": rows["trip"].is_null(),
                "the trip id was rounded like 1.2E+18, which merges trips": is_rounded,
            }
        if "occupied" in self.roles:
            return {"the occupancy can't be read": is_point_row & rows["occupied"].is_null()}
        return {}

    def _build_interval_expression(self) -> pl.Expr:
        interval = pl.lit(self._options.interval, pl.Float64)
        names = (self._get_column_name("geometry"), self._get_column_name("time"))
        if names == ("polyline", "timestamp"):
            is_json_list = pl.col("form") == "list"
            return interval.fill_null(pl.when(is_json_list).then(_PORTO_INTERVAL_SECONDS))
        return interval

    def _record_dropped_rows(
        self, chunk: pl.DataFrame, drop_masks: Mapping[str, pl.Series], stats: IngestStats
    ) -> pl.Series:
        """Record each invalid row under its first reason, and return the mask of valid rows."""
        reasons: list[pl.Expr] = [pl.col("drop_reason")] if "drop_reason" in chunk else []
        reasons += [pl.when(mask).then(pl.lit(reason)) for reason, mask in drop_masks.items()]
        rows = chunk.select("file_index", "row_number", reason=pl.coalesce(reasons))
        for reason in rows["reason"].drop_nulls().unique(maintain_order=True):
            self._table.drop_rows(rows, pl.col("reason") == reason, reason, stats)
        return rows["reason"].is_null()


def create_row_readers(
    table: TripTable, options: ReadOptions, map_time_zone: str | None
) -> list[RowReader]:
    """Return a reader for each set of files in `table` that have the same columns and metadata."""
    groups: dict[tuple[object, ...], list[TableFile]] = {}
    for file in table.files:
        reader = file.reader
        # A file without columns is a day without driving, such as an empty feature collection.
        if reader.columns:
            time_zones = tuple(map(reader.get_time_zone, reader.columns))
            schema_key = (*file.columns, reader.geometry, str(reader.crs), time_zones)
            groups.setdefault(schema_key, []).append(file)
    return [RowReader(table, files, options, map_time_zone) for files in groups.values()]


def _take_sample_chunks(chunks: Iterable[pl.DataFrame]) -> list[pl.DataFrame]:
    sample_chunks = []
    row_count = 0
    byte_count = 0.0
    for chunk in chunks:
        sample_chunks.append(chunk)
        row_count += len(chunk)
        byte_count += chunk.estimated_size()
        if row_count >= limits.SAMPLE_ROWS or byte_count > limits.MAX_ROW_BYTES:
            break
    return sample_chunks


def _concatenate_sample(chunks: list[pl.DataFrame]) -> pl.DataFrame:
    if not chunks:
        return pl.DataFrame()
    # Part files may store a column with different types; the sample keeps those of the first.
    similar_chunks = [chunk for chunk in chunks if chunk.schema == chunks[0].schema]
    return pl.concat(similar_chunks).head(limits.SAMPLE_ROWS)
