"""The commands for researchers."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option, Typer

import routecast
from irl_core.errors import InputError
from routecast.cli.options import (
    Features,
    Json,
    Map,
    Seed,
    check_output,
)
from routecast.cli.printing import print_result
from routecast.cli.progress import open_progress_bars
from routecast.cli.read_options import add_read_options
from routecast.cli.result_tables import format_comparison, format_estimate

app = Typer()


@app.command()
@add_read_options
def compare(
    map_source: Map,
    reading: dict[str, Any],
    method: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only these. May repeat.")
    ] = None,
    features: Features = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Score every method in one table. Each learns from four fifths of the trips.

    Example: routecast compare --map porto.osm.pbf --trips trips.csv
    """
    with open_progress_bars() as on_progress:
        table = routecast.compare(
            map_source,
            methods=method or (),
            features=features or (),
            seed=seed,
            progress=on_progress,
            **reading,
        )
    result = table.summary | {"methods": table.to_polars().to_dicts()}
    print_result(result, format_comparison(result), as_json=as_json)


@app.command()
@add_read_options
def estimate(
    map_source: Map,
    reading: dict[str, Any],
    use: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Only these terms: features, link_size, FEATURE:COLUMN=VALUE, FEATURE:COLUMN or "
            "FEATURE:period=night. May repeat.",
        ),
    ] = None,
    fix: Annotated[
        list[str] | None, Option(metavar="NAME=COST", help="Hold a coefficient. May repeat.")
    ] = None,
    start: Annotated[
        list[str] | None, Option(metavar="NAME=COST", help="Search from this value. May repeat.")
    ] = None,
    features: Features = None,
    exclude_round_trips: Annotated[
        bool, Option("--exclude-round-trips", help="Leave out trips that end near their start.")
    ] = False,
    errors: Annotated[
        Literal["standard", "robust", "clustered"] | None,
        Option(help="The errors behind t, p and the intervals. By default, the most general."),
    ] = None,
    ratio: Annotated[
        list[str] | None,
        Option(metavar="NAME/NAME", help="A ratio of coefficients, with its error. May repeat."),
    ] = None,
    against: Annotated[
        Path | None,
        Option(metavar="FILE", help="Test against the --json output of a nested model."),
    ] = None,
    test_trips: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Give the log-likelihood of these trips too. May repeat."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="A table: .csv, .parquet, .md or .tex."),
    ] = None,
    store: Annotated[
        str | None, Option(metavar="DIR", help="Publish a model with exactly these coefficients.")
    ] = None,
    force: Annotated[
        bool, Option("--force", help="With --store: as for train, override its checks.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Estimate coefficients with standard errors. Recursive logit, by plain maximum likelihood.

    Example: routecast estimate --map porto.osm.pbf --trips trips.csv --fix u_turn=20
    """
    from routecast.export.coefficients import TABLE_SUFFIXES

    check_output(output, [*(features or ()), *(test_trips or ()), against], *TABLE_SUFFIXES)
    fixed = _parse_costs("--fix", fix)
    names = [name.strip() for argument in use or () for name in argument.split(",")]
    ratio_names = [_parse_ratio(argument, [*names, *fixed]) for argument in ratio or ()]
    other_result = _read_result(against) if against else None
    with open_progress_bars() as on_progress:
        result = routecast.estimate(
            map_source,
            use=names,
            fixed=fixed,
            start=_parse_costs("--start", start),
            features=features or (),
            exclude_round_trips=exclude_round_trips,
            errors=errors,
            store=store,
            force=force,
            progress=on_progress,
            **reading,
        )
    document = dict(result)
    try:
        if output:
            result.save(output)
            document["output"] = str(output)
        if ratio_names:
            document["ratios"] = [result.compute_ratio(*pair) for pair in ratio_names]
        if other_result:
            document["likelihood_ratio"] = result.compute_likelihood_ratio(other_result)
        if test_trips:
            with open_progress_bars() as on_progress:
                document["held_out"] = result.compute_log_likelihood(
                    test_trips, progress=on_progress
                )
    finally:  # an error in these additions must not discard the estimate
        print_result(document, format_estimate(document), as_json=as_json)


def _parse_costs(flag: str, arguments: list[str] | None) -> dict[str, float]:
    """Parse NAME=COST arguments. The name of an interaction may itself contain '='."""
    costs = {}
    for argument in arguments or ():
        name, separator, text = argument.rpartition("=")
        if not separator:
            raise InputError(f"{flag} takes NAME=COST, such as u_turn=20")
        cost = math.nan
        with suppress(ValueError):
            cost = float(text)
        if not math.isfinite(cost):
            raise InputError(f"{flag}: {text!r} is not a number")
        costs[name.strip()] = cost
    return costs


def _parse_ratio(argument: str, term_names: list[str]) -> tuple[str, str]:
    """Split NAME/NAME. One of `term_names` may itself contain '/'."""
    for name in term_names:
        if argument.startswith(f"{name}/"):
            return name, argument.removeprefix(f"{name}/").strip()
    numerator, separator, denominator = argument.partition("/")
    if not separator:
        raise InputError("--ratio takes NAME/NAME, such as left/travel_time")
    return numerator.strip(), denominator.strip()


def _read_result(path: Path) -> dict[str, Any]:
    try:
        result = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: can't be read ({error.strerror})") from error
    except ValueError:
        result = None
    if not isinstance(result, dict) or "routes_digest" not in result:
        raise InputError(f"{path}: is not the output of routecast estimate --json")
    return result
