"""Assignment of roles to columns, by the user's options and by column names."""

import re
from collections.abc import Sequence

from irl_core.errors import InputError
from irl_core.ingest.options import ReadOptions
from irl_core.ingest.roles import DIRECTORY_NAME_COLUMN, FILE_NAME_COLUMN, ROLE_NAMES, ROLES
from irl_core.ingest.table_files import TableFile
from irl_core.tables.parsing import normalize_name

# The sets of roles that can give a trip's positions, in order of preference.
_LAYOUTS = (("segments",), ("nodes",), ("geometry",), ("lat", "lon"))
_POSITION_ROLES = {role for layout in _LAYOUTS for role in layout}
_PARTITION_ROLES = ("trip", "driver", "vehicle", "occupied")  # that a directory name can fill
_FILE_COLUMNS = (FILE_NAME_COLUMN, DIRECTORY_NAME_COLUMN)
_MAX_LISTED_COLUMNS = 40
_MAX_NAME_LENGTH = 40


def get_column_positions(options: ReadOptions) -> list[int]:
    """Return the column positions, counted from 1, that `options.columns` holds."""
    return [int(column) for column in options.columns.values() if _is_position(column)]


def is_header(names: Sequence[str], options: ReadOptions) -> bool:
    """Return whether `names` could be the header of a table of trips."""
    if max(get_column_positions(options), default=0) > len(names):
        return False
    return any(
        all(_find_role_candidates(role, names, options) for role in layout) for layout in _LAYOUTS
    )


def get_context_alias(index: int) -> str:
    """Return the name under which the column `options.context[index]` is read."""
    return f"context {index}"


def assign_roles(file: TableFile, options: ReadOptions) -> dict[str, int]:
    """Return the index in `file.columns` for each role and context alias that has a column.

    Raises:
        InputError: A requested column is missing, no column holds positions, or two columns are
            equally likely for a role.
    """
    _check_requested_columns(file, options)
    stored_columns = file.reader.columns
    candidates = {}
    for role in ROLES:
        is_requested = role in options.columns
        candidates[role] = _find_role_candidates(role, stored_columns, options)
        if not candidates[role] and (is_requested or role in _PARTITION_ROLES):
            candidates[role] = _find_role_candidates(role, file.columns, options)
    if file.reader.geometry in stored_columns and "geometry" not in options.columns:
        candidates["geometry"] = [stored_columns.index(file.reader.geometry)]

    for role in _POSITION_ROLES.difference(_choose_layout(file, candidates, options)):
        candidates[role] = []
    if candidates["trip"] and normalize_name(file.columns[candidates["trip"][0]]) != "id":
        candidates["occupied"] = []
    for index, name in enumerate(options.context):
        candidates[get_context_alias(index)] = _find_columns(name, file.columns)

    for role, indices in candidates.items():
        if len(indices) > 1:
            raise build_ambiguity_error(file, role, indices)
    return {role: indices[0] for role, indices in candidates.items() if indices}


def find_unused_columns(file: TableFile, roles: dict[str, int]) -> list[int]:
    """Return the indices of the stored and partition columns that have no role."""
    used_indices = set(roles.values())
    # A struct column such as `points` is in use if one of its members, `points.lat`, is.
    parent_names = {file.columns[index].rpartition(".")[0] for index in used_indices} - {""}
    return [
        index
        for index, name in enumerate(file.columns)
        if index not in used_indices and name not in parent_names and name not in _FILE_COLUMNS
    ]


def build_ambiguity_error(file: TableFile, role: str, indices: Sequence[int]) -> InputError:
    """Return the error for several columns that could each have `role`."""
    columns = file.columns
    names = " and ".join(f"{columns[index]!r} (column {index + 1})" for index in indices[:5])
    if role not in ROLES:
        return InputError(f"{file.reader.name}: {names} match the same context name; rename one")
    return InputError(
        f"{file.reader.name}: {names} could each be the {role}; choose one with "
        f'`columns={{"{role}": "NAME"}}`, or none with `columns={{"{role}": ""}}`'
    )


def _check_requested_columns(file: TableFile, options: ReadOptions) -> None:
    requested_columns = [column for column in options.columns.values() if _is_enabled(column)]
    if not options.context_is_optional:
        requested_columns += options.context
    for column in requested_columns:
        if _find_columns(column, file.reader.columns if _is_position(column) else file.columns):
            continue
        if _is_position(column):
            detail = f"positions run from 1 to {len(file.reader.columns)}"
        else:
            detail = f"its columns are: {_format_column_names(file)}"
        raise InputError(f"{file.reader.name}: has no column {column!r}; {detail}")


def _choose_layout(
    file: TableFile, candidates: dict[str, list[int]], options: ReadOptions
) -> tuple[str, ...]:
    layouts = [layout for layout in _LAYOUTS if all(candidates[role] for role in layout)]
    if not layouts:
        raise InputError(
            f"{file.reader.name}: found no latitude and longitude, geometry, segments or nodes "
            f"among the columns ({_format_column_names(file)}); name them with "
            '`columns={"lat": "NAME", "lon": "NAME"}`. If the file has no header row, give '
            'their positions, counted from 1: `columns={"lat": 1, "lon": 2}`'
        )

    def rank_layout(layout: tuple[str, ...]) -> tuple[bool, bool]:
        is_requested = any(role in options.columns for role in layout)
        # A singular `segment_id` beside coordinates annotates the fix; it is not the route.
        name = normalize_name(file.columns[candidates[layout[0]][0]])
        is_annotation = name.endswith(("id", "segment", "node"))
        return not is_requested, is_annotation

    return min(layouts, key=rank_layout)


def _format_column_names(file: TableFile) -> str:
    # The first line of a file without a header holds coordinates, which no message may quote.
    names = file.reader.columns[:_MAX_LISTED_COLUMNS]
    words = [name[:_MAX_NAME_LENGTH] for name in names if re.match(r"[^\W\d]", name)]
    return ", ".join(words) or "none has a name"


def _is_enabled(column: str | int | None) -> bool:
    return column not in ("", None)


def _is_position(column: str | int) -> bool:
    return re.fullmatch(r"[0-9]{1,9}", str(column)) is not None


def _find_columns(column: str | int, names: Sequence[str]) -> list[int]:
    """Return the indices that match by exact name, else by position, else by normalised name."""
    exact_matches = [index for index, name in enumerate(names) if name == str(column)]
    if exact_matches or column in _FILE_COLUMNS:
        return exact_matches
    if _is_position(column):
        return [int(column) - 1] if 1 <= int(column) <= len(names) else []
    normalized = normalize_name(str(column))
    return [
        index
        for index, name in enumerate(names)
        if normalized and normalize_name(name) == normalized and name not in _FILE_COLUMNS
    ]


def _find_role_candidates(role: str, names: Sequence[str], options: ReadOptions) -> list[int]:
    requested = {key: column for key, column in options.columns.items() if _is_enabled(column)}
    if role in options.columns:
        return _find_columns(requested[role], names) if role in requested else []
    reserved = {index for column in requested.values() for index in _find_columns(column, names)}
    full_names = [normalize_name(name) for name in names]
    # `position.lat` is a latitude, but `customer.id` is not a trip id.
    leaf_names = [normalize_name(re.sub(r"^.*\.(?!id$)", "", name.casefold())) for name in names]
    for group in map(str.split, ROLE_NAMES[role]):
        for normalized_names in (full_names, leaf_names):
            matches = [
                index
                for index, name in enumerate(normalized_names)
                if name in group and index not in reserved
            ]
            if matches:
                return matches
    return []
