"""The flags for reading trips, which are derived from the fields of `ReadOptions`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from irl_core.ingest.options import ReadOptions
from routecast.cli.options import check_output, parse_named_values

TRIPS_HELP = "A file, directory, glob or URL, or - for standard input."
# The flag and metavar of the options that hold several values, for which the flag is repeated.
_REPEATED_FLAGS = {"columns": ("--column", "ROLE=NAME"), "context": ("--context", "NAME")}
_HELP_PANEL = "Reading trips"


def add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --trips and the reading flags to a command, which receives them as the dict `reading`.

    A command that declares a parameter `trips` keeps that declaration in place of --trips.
    """
    command_parameters = dict(inspect.signature(command).parameters)
    del command_parameters["reading"]
    declares_trips = "trips" in command_parameters
    reading_parameters = list(_create_reading_parameters())
    if not declares_trips:
        option = Option(metavar="PATH", help=f"{TRIPS_HELP} May repeat.")
        reading_parameters.insert(0, _create_parameter("trips", list[str], option))

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        input_paths = [*arguments["trips"], arguments.get("map_source")]
        reading = {
            parameter.name: arguments.pop(parameter.name) for parameter in reading_parameters
        }
        syntax = "ROLE=NAME or ROLE=POSITION, such as lat=Breite"
        reading["columns"] = parse_named_values("--column", syntax, reading["columns"])
        reading["context"] = reading["context"] or ()
        for output_path in (arguments.get("output"), reading["dropped"]):
            check_output(output_path, input_paths)
        command(reading=reading, **arguments)

    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in (*command_parameters.values(), *reading_parameters)
    ]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def _create_reading_parameters() -> Iterator[inspect.Parameter]:
    for field in dataclasses.fields(ReadOptions):
        description = field.metadata.get("description")
        if field.name in _REPEATED_FLAGS:
            flag, metavar = _REPEATED_FLAGS[field.name]
            option = Option(flag, metavar=metavar, help=description, rich_help_panel=_HELP_PANEL)
            yield _create_parameter(field.name, list[str] | None, option, None)
        elif description:
            option = Option(help=description, rich_help_panel=_HELP_PANEL)
            yield _create_parameter(field.name, field.type, option, field.default)
    description = "List the dropped rows and trips in this CSV file."
    option = Option(metavar="FILE", help=description, rich_help_panel=_HELP_PANEL)
    yield _create_parameter("dropped", Path | None, option, None)


def _create_parameter(
    name: str, value_type: Any, option: Any, default: Any = inspect.Parameter.empty
) -> inspect.Parameter:
    annotation = Annotated[value_type, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
