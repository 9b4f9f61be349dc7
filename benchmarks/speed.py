"""Time routecast and its peers, and update the tables in docs/benchmarks.md.

Each part runs in a new process and replaces only its own rows. That page describes the setup.
"""

import argparse
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from processes import run_in_new_process
from result_tables import Row, format_row, replace_part_rows

PAGE_PATH = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"


class Part(NamedTuple):
    """A function that returns rows. It is imported by name, so that other parts add no memory."""

    module: str
    function: str
    options: tuple[str, ...] = ()  # the command-line options that are its arguments, in order


PARTS = {
    "build_porto": Part("network_build", "measure_porto_build"),
    "build_new_york": Part("network_build", "measure_new_york_build", ("peers",)),
    "matching": Part("matching_speed", "measure_matching", ("peers",)),
    "gradient_porto": Part("gradients", "measure_porto_gradient", ("store",)),
    "gradient_new_york": Part("gradients", "measure_new_york_gradient"),
    "million": Part("gradients", "measure_million_trip_gradient"),
    "training": Part("training", "measure_training", ("peers",)),
    "training_year": Part("training", "measure_year_training", ("released_directory",)),
    "service": Part("service", "measure_service", ("store",)),
    "fairness": Part("fairness", "measure_fairness", ("store",)),
    "avoid": Part("fairness", "measure_avoid", ("released_directory", "released_store")),
    "predict": Part(
        "predict", "measure_predict", ("store", "released_directory", "released_store")
    ),
    "routing": Part("routing", "measure_routing", ("store", "peers")),
    "assignment": Part("assignment", "measure_assignment", ("store",)),
    "finite": Part("finite", "measure_finite_training", ("imitation",)),
}


def run_part(name: str, arguments: argparse.Namespace) -> list[Row]:
    """Return the rows that the part `name` measures."""
    part = PARTS[name]
    function = getattr(import_module(part.module), part.function)
    rows: list[Row] = function(*(getattr(arguments, option) for option in part.options))
    return rows


def parse_arguments() -> argparse.Namespace:
    """Return the arguments, or exit if a selected part lacks an option that it needs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", help="a store with a model of Porto's training trips")
    parser.add_argument("--released-directory", help="a checkout of commit 5b3bac5")
    parser.add_argument("--released-store", help="like --store, but trained by that commit")
    parser.add_argument(
        "--peers", metavar="PYTHON", help="an interpreter that has Valhalla, OSRM and fastmm"
    )
    parser.add_argument("--imitation", metavar="PYTHON", help="an interpreter that has imitation")
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=list(PARTS), help="run only these parts"
    )
    parser.add_argument(
        "--no-write", action="store_true", help="print the rows, and leave the page unchanged"
    )
    arguments = parser.parse_args()
    for name in arguments.only:
        for option in PARTS[name].options:
            if not getattr(arguments, option):
                parser.error(f"the part {name} requires --{option.replace('_', '-')}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    for name in PARTS:
        if name not in arguments.only:
            continue
        rows = run_in_new_process(run_part, name, arguments)
        for row in rows:
            print(format_row(row, name), flush=True)
        if not arguments.no_write:
            page = replace_part_rows(PAGE_PATH.read_text("utf-8"), name, rows, list(PARTS))
            PAGE_PATH.write_text(page, "utf-8")


if __name__ == "__main__":
    main()
