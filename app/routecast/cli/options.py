"""Options that several commands share, and their validation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from irl_core.errors import InputError

CONFIG_HELP = "Settings in TOML. See docs/operations.md."
MAP_HELP = (
    "An OSM or GraphML file, a GMNS or TNTP link table, a built network, 'place:NAME' or "
    "'bbox:west,south,east,north'."
)
TABLE_SUFFIXES = ".parquet", ".geojson", ".gpkg", ".csv"

Map = Annotated[str, Option("--map", metavar="MAP", help=MAP_HELP)]
StoreLocation = Annotated[
    str,
    Option(
        "--store",
        metavar="DIR",
        envvar="ROUTECAST_STORE",
        help="The directory, or URL, of model versions.",
    ),
]
Features = Annotated[
    list[Path] | None,
    Option(metavar="FILE", help="A table of custom features, by segment or way id. May repeat."),
]
Scheduler = Annotated[
    str | None, Option(metavar="URL", help="Distribute the work over this Dask cluster.")
]
Output = Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write.")]
Json = Annotated[bool, Option("--json", help="Print the summary as JSON.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="The same seed gives the same result.")]
Port = Annotated[int | None, Option(min=1, max=65535, help="8000 by default.")]


def check_output(
    output_path: Path | None, input_paths: Sequence[str | Path | None], *suffixes: str
) -> None:
    """Raise InputError if `output_path` is an input or, given `suffixes`, has none of them."""
    if output_path is None:
        return
    if any(path and Path(path).resolve() == output_path.resolve() for path in input_paths):
        raise InputError(f"{output_path}: is also an input, so it won't be overwritten")
    if suffixes and output_path.suffix.lower() not in suffixes:
        raise InputError(f"{output_path}: the name must end in {' or '.join(suffixes)}")


def parse_named_values(flag: str, syntax: str, arguments: list[str] | None) -> dict[str, str]:
    """Parse the NAME=VALUE `arguments` of `flag`. The error for a malformed one quotes `syntax`."""
    values = {}
    for argument in arguments or ():
        name, separator, value = argument.partition("=")
        if not separator:
            raise InputError(f"{flag} takes {syntax}")
        values[name] = value
    return values
