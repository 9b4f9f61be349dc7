"""Time maximum causal entropy IRL on gridworlds, against the `imitation` package."""

from typing import Any, NamedTuple

import numpy as np
from common import read_peak_mb, time_call
from processes import run_peer
from result_tables import Row

from irl_core.finite.mdp import MDP
from irl_core.finite.planning import value_difference, value_iteration
from irl_core.finite.problem import FiniteProblem
from irl_core.finite.worlds import grid_moves
from irl_core.methods import method
from irl_core.utils.arrays import Floats

HORIZON = 20
DISCOUNT = 0.9
FEATURE_COUNT = 8
TRAJECTORY_COUNT = 500


class CountingProblem(FiniteProblem):
    """A problem that counts its gradient evaluations."""

    gradient_count = 0

    def compute_expected_counts(self, costs: Floats, causal: bool = True) -> tuple[float, Floats]:
        self.gradient_count += 1
        return super().compute_expected_counts(costs, causal)


class Gridworld(NamedTuple):
    """An MDP, its true rewards, and demonstrations of its optimal policy."""

    mdp: MDP
    rewards: Floats
    problem: CountingProblem


class TrainingRun(NamedTuple):
    """The learned cost of each state, and the work that it took."""

    costs: Floats
    seconds: float
    gradient_count: int


def build_gridworld(side_length: int) -> Gridworld:
    """Return a square gridworld whose rewards are linear in random features."""
    rng = np.random.default_rng(0)
    features = rng.random((side_length**2, FEATURE_COUNT)).astype(np.float32)
    mdp = MDP(grid_moves(side_length, noise=0.3, actions=4), DISCOUNT, features)
    rewards = features @ rng.normal(size=FEATURE_COUNT)
    _, policy = value_iteration(mdp, rewards)
    problem = CountingProblem.from_policy(mdp, policy, TRAJECTORY_COUNT, HORIZON, rng)
    assert isinstance(problem, CountingProblem)
    return Gridworld(mdp, rewards, problem)


def run_training(problem: CountingProblem) -> TrainingRun:
    """Train on `problem` until convergence."""
    problem.gradient_count = 0
    learn = method("max-causal-entropy")
    learned, seconds = time_call(learn, problem, np.random.default_rng(0), lambda *_: None)
    return TrainingRun(learned.costs, seconds, problem.gradient_count)


def build_imitation_job(world: Gridworld) -> dict[str, Any]:
    """Return `world` as a job for `peers.py`."""
    transitions = world.mdp.transitions.tocoo()
    start_counts = np.bincount(world.problem.states[:, 0], minlength=world.mdp.states)
    return {
        "transitions": [
            transitions.row.tolist(),
            transitions.col.tolist(),
            transitions.data.tolist(),
        ],
        "rewards": world.rewards.tolist(),
        "features": world.mdp.features.toarray().tolist(),
        "start_probabilities": (start_counts / TRAJECTORY_COUNT).tolist(),
        "horizon": HORIZON,
        "discount": DISCOUNT,
        "step_count": 5,
    }


def print_large_world_run() -> None:
    """Train on 250,000 states, and print the time, the memory and the policy's loss of value."""
    world = build_gridworld(500)
    run = run_training(world.problem)
    print(
        f"{world.mdp.states:,} states: {run.seconds:.0f} s, {run.gradient_count} gradients, "
        f"{read_peak_mb():.0f} MB"
    )
    learned_loss = value_difference(world.mdp, world.rewards, -run.costs)
    zero_loss = value_difference(world.mdp, world.rewards, np.zeros_like(world.rewards))
    print(f"Expected value difference: {learned_loss:.3f}; with zero rewards: {zero_loss:.3f}")


def measure_finite_training(imitation_python: str) -> list[Row]:
    """Compare the time of a training step. Raises AssertionError if the visitations differ."""
    world = build_gridworld(50)
    runs = [run_training(world.problem) for _ in range(3)]
    peak_mb = read_peak_mb()
    imitation = run_peer(imitation_python, "imitation", build_imitation_job(world))

    _, expected_counts = world.problem.compute_expected_counts(-world.rewards)
    difference = np.abs(expected_counts / TRAJECTORY_COUNT - imitation["visitations"]).max()
    np.testing.assert_array_less(difference, 1e-6)
    print(f"State visitation frequencies differ by at most {difference:.1e}")
    print_large_world_run()
    row = Row(
        task=f"A training step on {world.mdp.states:,} states",
        baseline="`imitation`",
        seconds=[run.seconds / run.gradient_count for run in runs],
        baseline_seconds=imitation["step_seconds"],
        peak_mb=peak_mb,
        baseline_peak_mb=imitation["peak_mb"],
    )
    return [row]
