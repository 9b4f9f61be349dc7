"""Measure accuracy on Porto that `routecast evaluate` and the scorer do not cover.

    python benchmarks/accuracy.py STORE [trips] [ideas] [durations] [detours] [verdicts] [coverage]

trips      baselines and the learning curve, on a validation fifth of the training trips
ideas      the gain from each part of the route model, on the same validation set
durations  the error of predicted durations, and the coverage of their intervals
detours    how well the detour score separates simulated detours from real trips
verdicts   how many real traces get a detour score
coverage   how often the destination's radius and interval hold at a random moment
"""

import argparse

from ablations import print_ablation, print_learning_curve
from detours import print_detour_accuracy, print_verdict_counts
from durations import print_duration_accuracy
from interval_coverage import print_coverage
from paths import DATA_DIRECTORY

import routecast

VALIDATION_PARTS = {"trips": print_learning_curve, "ideas": print_ablation}
TEST_PARTS = {
    "durations": print_duration_accuracy,
    "detours": print_detour_accuracy,
    "verdicts": print_verdict_counts,
    "coverage": print_coverage,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("store", help="a store with a model of Porto's training trips")
    parser.add_argument("parts", nargs="+", choices=[*VALIDATION_PARTS, *TEST_PARTS])
    parser.add_argument(
        "--dataset", default="porto", help="the data set that the store was trained on"
    )
    arguments = parser.parse_args()
    store = routecast.Store.at(arguments.store)
    for name in arguments.parts:
        if name in VALIDATION_PARTS:
            VALIDATION_PARTS[name](store)
        else:
            TEST_PARTS[name](store, DATA_DIRECTORY / arguments.dataset)


if __name__ == "__main__":
    main()
