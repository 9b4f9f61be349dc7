"""Plot three results from the IRL literature.

Usage: python examples/papers.py OUTPUT_DIRECTORY [--store STORE --trips TRIPS]

It needs routecast[all]. Without a store and trips, the last plot uses simulated trips.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import routecast
from irl_core.finite import worlds
from irl_core.finite.planning import policy_iteration, value_difference
from irl_core.finite.problem import FiniteProblem
from irl_core.methods import linear_program, method
from routecast.workflows.simulate import get_demo_map_path

MAX_TRIPS = 300
DISTRACTOR_COUNT = 4
PREFIX_FRACTIONS = np.linspace(0.1, 0.9, 9)


def plot_linear_programs(rng):
    """Return figures 2 to 4 of Ng and Russell (2000)."""
    figure, (true_axes, learned_axes, car_axes) = plt.subplots(
        1, 3, figsize=(12, 3.6), layout="constrained"
    )

    size = 5
    mdp, true_rewards = worlds.gridworld(size)
    _, policy = policy_iteration(mdp, true_rewards)
    learned_rewards = linear_program.state_rewards(mdp, policy)
    figure.colorbar(true_axes.imshow(true_rewards.reshape(size, size), origin="lower"))
    figure.colorbar(learned_axes.imshow(learned_rewards.reshape(size, size), origin="lower"))
    true_axes.set_title("Gridworld: true reward")
    learned_axes.set_title("Recovered")

    size = 60
    mdp, true_rewards = worlds.mountain_car(size)
    _, policy = policy_iteration(mdp, true_rewards)
    sampled_states = rng.choice(mdp.states, 2000, replace=False)
    weights = linear_program.feature_weights(mdp, policy, sampled_states)
    learned_rewards = (mdp.features @ weights)[::size]
    rescaled_rewards = (learned_rewards - learned_rewards.max()) / np.ptp(learned_rewards)
    positions = np.linspace(-1.2, 0.6, size)
    car_axes.plot(positions, true_rewards[::size], label="true")
    car_axes.plot(positions, rescaled_rewards, label="recovered, rescaled")
    car_axes.set(title="Mountain car", xlabel="position", ylabel="reward")
    car_axes.legend()
    return figure


def plot_binaryworld(rng):
    """Return the comparison of Wulfmeier et al. (2015): 128 demonstrations, 30% random actions."""
    size = 32
    mdp, true_rewards = worlds.binaryworld(size, rng)
    _, optimal_policy = policy_iteration(mdp, true_rewards)
    noisy_policy = 0.7 * mdp.to_action_probabilities(optimal_policy) + 0.3 / mdp.actions
    problem = FiniteProblem.from_policy(mdp, noisy_policy, count=128, horizon=16, rng=rng)
    rewards_by_title = {"Binaryworld: true reward": true_rewards}
    for name in ("maxent", "deep-maxent"):
        learned_rewards = -method(name)(problem, rng, lambda *_: None).costs
        difference = value_difference(mdp, true_rewards, learned_rewards)
        rewards_by_title[f"{name}: value difference {difference:.2f}"] = learned_rewards

    figure, all_axes = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
    for axes, (title, rewards) in zip(all_axes, rewards_by_title.items(), strict=True):
        axes.imshow(rewards.reshape(size, size))
        axes.set(title=title, xticks=[], yticks=[])
        print(title)
    return figure


def measure_destination_accuracy(model, trips, rng):
    """Return, for each of `PREFIX_FRACTIONS`, how often the true destination is ranked first."""
    pieces = routecast.match(model.network, trips).to_geodataframe()
    routes = pieces.drop_duplicates("trip_id", keep=False)[:MAX_TRIPS]  # trips matched in one piece
    destinations = [line.coords[-1][::-1] for line in routes.geometry]
    is_correct = np.zeros((len(routes), len(PREFIX_FRACTIONS)), bool)
    for trip, segments in enumerate(routes["segments"]):
        distractors = rng.choice(np.delete(np.arange(len(routes)), trip), DISTRACTOR_COUNT)
        candidates = [destinations[index] for index in (*distractors, trip)]
        for column, fraction in enumerate(PREFIX_FRACTIONS):
            prefix = list(segments[: max(round(fraction * len(segments)), 1)])
            response = model.destination(segments=prefix, candidates=candidates)
            probabilities = [candidate["probability"] for candidate in response["destinations"]]
            is_correct[trip, column] = np.argmax(probabilities) == DISTRACTOR_COUNT
    return is_correct.mean(axis=0)


def plot_destinations(rng, store=None, trips=None):
    """Return the experiment of Ziebart et al. (2008): find a trip's destination among five."""
    title = "Destination among five"
    if store:
        model = routecast.load(store)
    else:
        network = routecast.build(get_demo_map_path())
        model = routecast.train(network, routecast.simulate(network, 500))
        trips = routecast.simulate(network, 200, seed=1)
        title += ", simulated trips"
    accuracy_percent = 100 * measure_destination_accuracy(model, trips, rng)
    figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
    axes.plot(100 * PREFIX_FRACTIONS, accuracy_percent, "o-")
    axes.set(title=title, xlabel="% of the trip seen", ylabel="% right", ylim=(0, 100))
    print(title, accuracy_percent.round())
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--store")
    parser.add_argument("--trips")
    arguments = parser.parse_args()
    if bool(arguments.store) != bool(arguments.trips):
        parser.error("--store and --trips must be used together")
    arguments.output_directory.mkdir(parents=True, exist_ok=True)

    def save_plot(file_name, plot_function, *plot_arguments):
        figure = plot_function(np.random.default_rng(0), *plot_arguments)
        figure.savefig(arguments.output_directory / file_name, dpi=80)

    save_plot("linear_programs.png", plot_linear_programs)
    save_plot("binaryworld.png", plot_binaryworld)
    save_plot("destinations.png", plot_destinations, arguments.store, arguments.trips)


if __name__ == "__main__":
    main()
