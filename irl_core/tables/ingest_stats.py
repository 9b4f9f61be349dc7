"""Statistics of a run: what was read, how it was interpreted, and what was dropped and why."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Literal

RecordUnit = Literal["rows", "trips"]
MAX_EXAMPLES = 3
_PATH_KEYS = frozenset({"file", "files", "path", "paths", "name", "examples"})


@dataclass
class IngestStats:
    """Counters of files, rows and trips.

    Attributes:
        on_drop: Called with the unit, reason and names of all dropped rows and trips.
        file_count: The number of tables read.
        read_counts: The number of rows and trips read, including dropped ones.
        dropped_counts: The number of dropped rows and trips, by unit and reason.
        examples: The first `MAX_EXAMPLES` names for each key of `dropped_counts`.
        interpretations: JSON objects that describe how the tables were read. File names belong
            under the keys `file`, `files`, `path`, `paths`, `name` or `examples`.
        skipped_files: The paths of the files that were not read, by reason.
        gps_error_m: The median estimated GPS error of the matched trips, once it is known.
    """

    on_drop: Callable[[RecordUnit, str, Sequence[str]], None] | None = None
    file_count: int = 0
    read_counts: Counter[RecordUnit] = field(default_factory=Counter)
    dropped_counts: Counter[tuple[RecordUnit, str]] = field(default_factory=Counter)
    examples: dict[tuple[RecordUnit, str], list[str]] = field(default_factory=dict)
    interpretations: list[dict[str, Any]] = field(default_factory=list)
    skipped_files: dict[str, list[str]] = field(default_factory=dict)
    gps_error_m: float | None = None

    def record_dropped(self, unit: RecordUnit, reason: str, names: Sequence[str]) -> None:
        """Record dropped rows, named by location, or dropped trips, named by id."""
        if not names:
            return
        self.dropped_counts[unit, reason] += len(names)
        examples = self.examples.setdefault((unit, reason), [])
        examples += names[: MAX_EXAMPLES - len(examples)]
        if self.on_drop:
            self.on_drop(unit, reason, names)

    def record_skipped_file(self, path: str | PurePath, reason: str) -> None:
        """Record a file that was not read. `reason` is published, so it must name no path."""
        self.skipped_files.setdefault(reason, []).append(str(path))

    def build_summary(self, *, examples: bool = True) -> dict[str, Any]:
        """Return the statistics as JSON values.

        Args:
            examples: Whether to include trip ids and paths. They can identify a driver, so a
                published model has none.
        """
        summary: dict[str, Any] = {
            "files": self.file_count,
            "rows": self._summarize_unit("rows", examples),
            "trips": self._summarize_unit("trips", examples),
        }
        if self.gps_error_m is not None:
            summary["gps_error_m"] = self.gps_error_m
        if self.skipped_files:
            summary["skipped_files"] = [
                _summarize_reason(reason, len(paths), paths if examples else None)
                for reason, paths in self.skipped_files.items()
            ]
        if self.interpretations:
            summary["interpretations"] = (
                list(self.interpretations) if examples else _remove_paths(self.interpretations)
            )
        return summary

    def _summarize_unit(self, unit: RecordUnit, examples: bool) -> dict[str, Any]:
        dropped = [
            _summarize_reason(reason, count, self.examples[unit, reason] if examples else None)
            for (dropped_unit, reason), count in self.dropped_counts.most_common()
            if dropped_unit == unit
        ]
        return {
            "read": self.read_counts[unit],
            "used": self.read_counts[unit] - sum(entry["count"] for entry in dropped),
            "dropped": dropped,
        }


def _summarize_reason(reason: str, count: int, examples: list[str] | None) -> dict[str, Any]:
    entry: dict[str, Any] = {"reason": reason, "count": count}
    if examples is not None:
        entry["examples"] = examples[:MAX_EXAMPLES]
    return entry


def _remove_paths(interpretations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the distinct interpretations without their file names."""
    distinct: dict[str, dict[str, Any]] = {}
    for interpretation in interpretations:
        anonymous = {key: value for key, value in interpretation.items() if key not in _PATH_KEYS}
        distinct.setdefault(repr(anonymous), anonymous)
    return list(distinct.values())
