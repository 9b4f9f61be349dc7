"""The reader of TNTP networks: https://github.com/bstabler/TransportationNetworks"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from irl_core.errors import InputError
from irl_core.network.network import Network
from irl_core.network.osm_data import WarningCounts
from irl_core.network.osm_ids import parse_osm_id
from irl_core.network.readers.link_network import (
    LinkTable,
    assign_link_ids,
    build_link_network,
    find_file,
)
from irl_core.network.readers.tntp_format import TntpFile, read_tntp_file
from irl_core.tables.parsing import normalize_name
from irl_core.tables.quantities import METRES_PER_UNIT, SECONDS_PER_UNIT, find_bracketed_unit
from irl_core.utils.arrays import Floats, Ints

# A set of files differs in one word: `NAME_net.tntp`, `NAME_node.tntp`, `NAME_trips.tntp`.
_NETWORK_FILE_NAME = re.compile(r"(?i)(.*)net(?:work)?((?:[_.-].*)?\.tntp)")
_STANDARD_COLUMNS = (
    *("init_node", "term_node", "capacity", "length", "free_flow_time"),
    *("b", "power", "speed", "toll", "link_type"),
)
_COLUMN_ALIASES = {
    "init_node": "from tail from_node from_node_id",
    "term_node": "to head to_node to_node_id",
    "free_flow_time": "fftt fft ftime",
    "length": "distance",
}
_COLUMN_BY_ALIAS = {
    normalize_name(alias): column
    for column, aliases in _COLUMN_ALIASES.items()
    for alias in (column, *aliases.split())
}
_LINK_TAGS = {"highway": "road", "oneway": "yes", "lanes": "1"}


def find_tntp_network_file(path: Path) -> Path | None:
    """Return `path` if it is a TNTP file, or the network file in the directory `path`, or None.

    Raises InputError if the directory has several network files.
    """
    if not path.is_dir():
        return path if path.suffix.lower() == ".tntp" else None
    paths = sorted(file for file in path.iterdir() if _NETWORK_FILE_NAME.fullmatch(file.name))
    if len(paths) > 1:
        raise InputError(f"holds both {paths[0].name} and {paths[1].name}; name the file to use")
    return paths[0] if paths else None


def list_tntp_files(network_path: Path) -> list[Path]:
    """Return the files that `read_tntp_network` reads."""
    paths = network_path, _find_node_file(network_path), find_file(network_path.parent, "readme.md")
    return [path for path in paths if path]


def read_tntp_network(path: Path) -> Network:
    """Return the network of a `NAME_net.tntp` file, with the node file beside it if there is one.

    Raises InputError, naming the line, if a file is malformed.
    """
    file = read_tntp_file(path)
    if not file.lines:
        raise InputError("holds no link")
    headers = _parse_header(file)
    cells = _split_rows(file, list(headers))
    line_numbers = [line_number for line_number, _ in file.lines]
    link_count = len(line_numbers)
    warning_counts: WarningCounts = Counter()
    stated_link_count = _parse_metadata_integer(file, "NUMBER OF LINKS") or link_count
    warning_counts["links of <NUMBER OF LINKS> are missing: is the file cut off?"] = max(
        stated_link_count - link_count, 0
    )

    end_ids = np.column_stack(
        [_parse_node_ids(cells.pop(column), line_numbers) for column in _STANDARD_COLUMNS[:2]]
    )
    node_ids, link_nodes = np.unique(end_ids, return_inverse=True)
    link_ids = assign_link_ids(cells.pop("link_id", [""] * link_count))
    columns = {
        column: _parse_numbers(texts, column, line_numbers)
        for column, texts in cells.items()
        if not column.endswith("_id")
    }
    length = columns.pop("length", np.full(link_count, np.nan))
    travel_time = columns.pop("free_flow_time", np.zeros(link_count))
    is_negative = (length < 0) | (travel_time < 0)
    if is_negative.any():
        raise InputError(f"line {line_numbers[is_negative.argmax()]}: a length or time is negative")
    time_unit = _find_unit(path, headers.get("free_flow_time", ""), "time", SECONDS_PER_UNIT)
    travel_time_s = travel_time * SECONDS_PER_UNIT[time_unit or "min"]
    tags = [_LINK_TAGS] * link_count
    if "lanes" in columns:
        tags = [_LINK_TAGS | {"lanes": f"{lanes:g}"} for lanes in columns.pop("lanes")]

    first_through_node = _parse_metadata_integer(file, "FIRST THRU NODE")
    table = LinkTable(
        node_ids=node_ids,
        node_xy=_read_node_positions(path, node_ids, warning_counts),
        centroid_ids=node_ids[node_ids < first_through_node],
        link_ids=link_ids,
        link_nodes=link_nodes.reshape(-1, 2),
        tags=tags,
        length=length if (length > 0).any() else np.full(link_count, np.nan),
        length_unit=_find_unit(path, headers.get("length", ""), "distance", METRES_PER_UNIT),
        feature_columns=columns,
        travel_time_s=travel_time_s if (travel_time_s > 0).any() else None,
        warning_counts=warning_counts,
    )
    return build_link_network(table)


def _find_node_file(network_path: Path) -> Path | None:
    match = _NETWORK_FILE_NAME.fullmatch(network_path.name)
    prefix, suffix = match.groups() if match else (f"{network_path.stem}_", ".tntp")
    paths = (find_file(network_path.parent, prefix + word + suffix) for word in ("node", "nodes"))
    return next(filter(None, paths), None)


def _parse_metadata_integer(file: TntpFile, key: str) -> int:
    """Return the value of `<key>`, or 0 if it is absent."""
    match = re.match(r"\d+", file.metadata.get(key, ""))
    return int(match[0]) if match else 0


def _parse_header(file: TntpFile) -> dict[str, str]:
    """Return the header of each column, by its standard name or its header in snake case.

    The header is a comment, or a first line of text, which is then removed from `file.lines`.
    Without one, the columns have the standard order.
    """
    first_line_number, first_line = file.lines[0]
    candidates = [text for line_number, text in file.comments if line_number < first_line_number]
    for text in (first_line, *reversed(candidates)):
        for names in (text.split("\t"), text.split()):
            headers = [name.strip("; ") for name in names if name.strip("; ")]
            columns = [_get_column_name(header) for header in headers]
            if {*_STANDARD_COLUMNS[:2]} <= {*columns}:
                if text is first_line:
                    del file.lines[0]
                return dict(zip(columns, headers, strict=True))
    cell_count = len(first_line.rstrip(";").split())
    if cell_count < len(_STANDARD_COLUMNS[:5]) or not first_line[0].isdigit():
        raise InputError(
            f"line {first_line_number}: expected a link's init node, term node, capacity, length "
            "and free-flow time; the map is the file NAME_net.tntp"
        )
    extra_columns = [f"column_{number}" for number in range(1, cell_count + 1)]
    columns = [*_STANDARD_COLUMNS, *extra_columns[len(_STANDARD_COLUMNS) :]][:cell_count]
    return {column: column for column in columns}


def _get_column_name(header: str) -> str:
    name = re.split(r"[(\[]", header)[0]
    return _COLUMN_BY_ALIAS.get(normalize_name(name)) or "_".join(name.casefold().split())


def _split_rows(file: TntpFile, columns: list[str]) -> dict[str, list[str]]:
    """Return the cells of each column. A header may name last columns that no row has."""
    rows = [line.rstrip("; \t").split() for _, line in file.lines]
    cell_count = min(max(map(len, rows), default=0), len(columns))
    if cell_count < 2:
        raise InputError("holds no link")
    for index, (line_number, line) in enumerate(file.lines):
        if len(rows[index]) < cell_count:  # only tabs show which cell is empty
            rows[index] = [cell.strip() for cell in line.rstrip("; ").split("\t")][:cell_count]
        if len(rows[index]) != cell_count:
            raise InputError(f"line {line_number}: has more or fewer cells than the header")
    return {
        column: [row[index] for row in rows] for index, column in enumerate(columns[:cell_count])
    }


def _parse_node_ids(texts: list[str], line_numbers: list[int]) -> Ints:
    ids = [parse_osm_id(text.removesuffix(".0")) for text in texts]
    if None in ids:
        row = ids.index(None)
        raise InputError(f"line {line_numbers[row]}: {texts[row][:40]!r} is not a node number")
    return np.array(ids, np.int64)


def _parse_numbers(texts: list[str], column: str, line_numbers: list[int]) -> Floats:
    """Return the cells as numbers, with NaN for an empty or infinite one."""
    numbers = np.empty(len(texts))
    for row, text in enumerate(texts):
        try:
            numbers[row] = float(text) if text else math.nan
        except ValueError:
            raise InputError(
                f"line {line_numbers[row]}: `{column}` is not a number such as 1200.5 "
                f"(the cell is {text[:40]!r})"
            ) from None
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _find_unit(path: Path, header: str, quantity: str, units: Mapping[str, float]) -> str | None:
    """Return the unit in a column's header, else that in the README.md beside `path`, or None.

    The public networks state their units in lines such as `Distance: miles`.
    """
    unit = find_bracketed_unit(header)
    if unit is not None:
        if unit not in units:
            raise InputError(f"the column {header!r} has an unknown unit; use {', '.join(units)}")
        return unit
    readme_path = find_file(path.parent, "readme.md")
    readme = readme_path.read_text("utf-8-sig", "replace").lower() if readme_path else ""
    stated_units = re.findall(rf"(?m)^[\W]*{quantity}: *([a-z]+)", readme)
    return next((unit for unit in stated_units if unit in units), None)


def _read_node_positions(
    network_path: Path, node_ids: Ints, warning_counts: WarningCounts
) -> Floats | None:
    """Return x and y of each of `node_ids`, or None unless a node file has them all."""
    path = _find_node_file(network_path)
    if path is None:
        return None
    position_by_id = {}
    for index, (line_number, line) in enumerate(read_tntp_file(path).lines):
        if index == 0 and not line[0].isdigit():
            continue  # the header
        try:
            node_id, x, y = map(float, line.rstrip(";").split()[:3])
        except ValueError:
            node_id = x = y = math.nan
        if not math.isfinite(node_id + x + y):
            raise InputError(f"{path.name} line {line_number}: expected a node number, x and y")
        position_by_id[int(node_id)] = x, y
    missing_count = len(set(node_ids.tolist()) - position_by_id.keys())
    if missing_count:
        warning_counts[f"nodes are not in {path.name}, so it was ignored"] = missing_count
        return None
    return np.array([position_by_id[node_id] for node_id in node_ids.tolist()])
