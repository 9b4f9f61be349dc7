"""Measure the map matcher's accuracy and scaling. `speed.py` compares its speed with the peers'.

    python benchmarks/matchers.py [--peers PYTHON] [accuracy] [growth] [porto]

accuracy  F1 against Valhalla's, on simulated trips with known routes
growth    time and memory of `routecast match` on Porto's trips, and on ten times as many
porto     F1 on Porto's test cases, and how many training trips give a route
"""

import argparse
from collections.abc import Callable

from matching_porto import print_porto_accuracy, print_scaling
from matching_simulation import print_simulated_accuracy


def main() -> None:
    parts: dict[str, Callable[[], None]] = {
        "accuracy": lambda: print_simulated_accuracy(arguments.peers),
        "growth": print_scaling,
        "porto": print_porto_accuracy,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter that has Valhalla")
    parser.add_argument("parts", nargs="+", choices=parts)
    arguments: argparse.Namespace = parser.parse_args()
    if "accuracy" in arguments.parts and not arguments.peers:
        parser.error("the part accuracy requires --peers")
    for name in arguments.parts:
        parts[name]()


if __name__ == "__main__":
    main()
