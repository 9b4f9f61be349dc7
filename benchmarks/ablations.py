"""Route accuracy with fewer training trips, or with parts of the model removed.

These models are never published, so they are fitted without the privacy filter.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from irl_core.metrics.routes import (
    compute_baseline_matches,
    compute_match_means,
    is_point_to_point,
    score_routes,
)
from irl_core.models.route_choice.context_classes import RouteChoice
from irl_core.training.fitter import Fitter
from irl_core.training.pipeline import split_validation_set
from irl_core.training.route_choice import refit_route_choice, train_route_choice
from irl_core.training.route_sample import RouteSample
from irl_core.training.training_trips import TrainingTrips
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.progress import ignore_progress
from routecast.storage.model_store import Store
from routecast.storage.trip_store import TripStore

TRAINING_SET_SIZES = (200, 1000, 3000)
OFFSET_PRECISION = 4.0
OUTLIER_WEIGHT = 0.2


class Experiment(NamedTuple):
    """The live route model, a fitter for its network, and a split of its training trips."""

    live_choice: RouteChoice
    fitter: Fitter
    train_set: Demonstrations
    validation_set: Demonstrations  # point-to-point trips only

    def print_scores(self, label: str, choice: RouteChoice) -> None:
        """Print the mean scores of `choice` on the validation set."""
        print(label, score_routes(choice, self.validation_set).compute_means(), flush=True)


def load_experiment(store: Store) -> Experiment:
    """Return the experiment for the live model of `store`."""
    _, model = store.load_live()
    trips = TripStore(store).load_training_trips(model.sources)
    train_set, validation_set = split_validation_set(trips, seed=0)
    validation_set = validation_set.filter(is_point_to_point(model.network, validation_set))
    fitter = Fitter(model.network, model.route_choice.symbolic, ignore_progress)
    return Experiment(model.route_choice, fitter, train_set, validation_set)


def print_learning_curve(store: Store) -> None:
    """Print the baselines' scores, then those of models trained on subsets of the trips."""
    experiment = load_experiment(store)
    turn_counts = experiment.train_set.routes.count_turns(experiment.live_choice.network)
    baseline_matches = compute_baseline_matches(
        experiment.live_choice, turn_counts, experiment.validation_set.routes
    )
    for name, matches in baseline_matches.items():
        print(name, compute_match_means(matches))
    time_zone = experiment.live_choice.time_zone
    prepare_trips = partial(TrainingTrips.build, experiment.fitter.network, is_filtered=False)
    for trip_count in TRAINING_SET_SIZES:
        trips = experiment.train_set.take(np.arange(trip_count))
        train_set, tuning_set = split_validation_set(trips, seed=1)
        choice = train_route_choice(
            experiment.fitter, prepare_trips(train_set), tuning_set, time_zone
        )
        choice = refit_route_choice(choice, prepare_trips(trips), ignore_progress)
        experiment.print_scores(f"{trip_count} trips", choice)


def print_ablation(store: Store) -> None:
    """Print the scores of the prior, then with features, offsets and the outlier component."""
    experiment = load_experiment(store)
    fitter = experiment.fitter
    latent_class = fitter.build_prior_class()
    choice = replace(
        experiment.live_choice, classes=(latent_class,), outlier_classes=(), outlier_weight=0.0
    )
    experiment.print_scores("prior weights", choice)

    trips = TrainingTrips.build(fitter.network, experiment.train_set, is_filtered=False)
    sample = RouteSample.from_trips(trips, choice.time_zone)
    costs_by_stage = {
        "features": fitter.build_feature_costs(),
        "offsets": fitter.build_offset_costs(OFFSET_PRECISION),
    }
    for stage, linear_costs in costs_by_stage.items():
        trial_class = fitter.fit(
            stage, linear_costs, sample.routes, sample.weights, latent_class.parameters
        )
        latent_class = trial_class.build_latent_class()
        choice = replace(choice, classes=(latent_class,))
        experiment.print_scores(stage, choice)

    choice = replace(
        choice,
        outlier_classes=(latent_class,),
        outlier_weight=OUTLIER_WEIGHT,
        offset_precision=OFFSET_PRECISION,
    )
    choice = refit_route_choice(choice, trips, ignore_progress)
    experiment.print_scores("outlier component", choice)
