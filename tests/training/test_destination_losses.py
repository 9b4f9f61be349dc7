"""The destination model's MLPs, losses and sampling, against slow references."""

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from irl_core.models.destination.features import (
    CELL_INPUTS,
    DURATION_SHIFT_S,
    TRIP_INPUTS,
    CellFeature,
)
from irl_core.models.destination.mlp import MLP, Layer, compute_outputs
from irl_core.models.destination.prefix_summary import summarize_steps
from irl_core.models.destination.remaining_time import (
    TimeInputs,
    compute_mixture_bounds,
    predict_log_seconds,
)
from irl_core.training.destination_backprop import run_forward
from irl_core.training.destination_examples import (
    Examples,
    LabelledTrips,
    generate_examples,
)
from irl_core.training.destination_mlp import compute_score_gradient, fit_score_mlp, fit_time_mlps
from irl_core.training.destination_prefixes import cut_trips
from irl_core.trips.context import TripContext
from tests.support.fleets import match_demonstrations, simulate_fleet_trips


def build_random_mlp(rng):
    """Return an MLP with 6 features, hidden layers of 5 and 4 units, and 2 outputs."""
    layers = [
        Layer(rng.normal(size=shape), rng.normal(size=shape[0])) for shape in ((5, 6), (4, 5))
    ]
    return MLP(
        feature_min=np.full((6, 1), -9.0),
        feature_max=np.full((6, 1), 9.0),
        feature_mean=rng.normal(size=(6, 1)),
        feature_scale=1 + rng.random((6, 1)),
        hidden_layers=tuple(layers),
        output_weights=rng.normal(size=(2, 4)),
        skip_weights=rng.normal(size=(2, 6)),
        output_bias=rng.normal(size=(2, 1)),
    )


def compute_finite_differences(compute_loss, point):
    steps = 1e-6 * np.eye(len(point))
    return [(compute_loss(point + step) - compute_loss(point - step)) / 2e-6 for step in steps]


def test_the_serving_kernel_agrees_with_the_training_pass_and_clips_features():
    rng = np.random.default_rng(0)
    mlp = build_random_mlp(rng)
    features = rng.normal(0, 8, (7, 600)).astype(np.float32)
    features[[1, 4]] = features[[1, 4], :1]
    inputs = (features[:6].clip(-9, 9) - mlp.feature_mean) / mlp.feature_scale
    expected, _ = run_forward(mlp, inputs, np.empty((0, 1)))
    column_inputs = np.array([6, 0, 2, 5, 3])  # input 6 is beyond those of the MLP
    flat_mlp = mlp.flatten(column_inputs, np.array([4, 1]))
    [outputs] = compute_outputs(flat_mlp, features[column_inputs][None], features[[[4, 1]], 0])
    np.testing.assert_allclose(outputs, expected, atol=1e-3)


def test_backpropagation_matches_finite_differences():
    rng = np.random.default_rng(0)
    mlp = build_random_mlp(rng)
    inputs = rng.normal(size=(4, 20))
    shared_inputs = rng.normal(size=(2, 5))
    all_inputs = np.vstack([inputs, shared_inputs.repeat(4, axis=1)])
    output_gradient = rng.normal(size=(2, 20))

    def compute_loss(weights):
        outputs, _ = run_forward(mlp.unpack_weights(weights), all_inputs, np.empty((0, 1)))
        return (outputs * output_gradient).sum()

    _, run_backward = run_forward(mlp, inputs, shared_inputs)
    expected = compute_finite_differences(compute_loss, mlp.pack_weights())
    assert run_backward(output_gradient) == pytest.approx(expected, abs=1e-5)


def test_the_score_gradient_is_that_of_cross_entropy_plus_energy_score():
    rng = np.random.default_rng(0)
    examples = Examples.allocate(1, 15)
    column_count = examples.log_inclusion.shape[1]
    examples.log_inclusion[0, :12] = -rng.random(12)
    examples.displacements[0] = rng.normal(size=(column_count, 2)) @ [1, 1j]
    examples.is_true_cell[0, [0, 5]] = True
    true_end, *cells = examples.displacements[0].tolist()

    def compute_loss(corrections):
        logits = corrections - examples.log_inclusion[0]
        weights = softmax(logits[1:])
        energy = weights @ np.abs(np.subtract(cells, true_end))
        energy -= weights @ np.abs(np.subtract.outer(cells, cells)) @ weights / 2
        return logsumexp(np.delete(logits, 5)) - logits[0] + 0.7 * energy

    corrections = rng.normal(size=column_count)
    [gradient] = compute_score_gradient(corrections, examples, 0.7)
    assert gradient == pytest.approx(
        compute_finite_differences(compute_loss, corrections), abs=1e-6
    )


def test_sampled_cells_estimate_sums_over_all_cells(town, town_model):
    choice = town_model.route_choice
    destination_model = town_model.destination_model
    trips = match_demonstrations(town, simulate_fleet_trips(choice.base_model, 1, 0))
    trip_count = 120
    trips = trips.take(np.zeros(trip_count, int))
    ends = town.complex_midpoints[trips.last_segments]
    spans = np.tile([0.0, 1.0], (trip_count, 1))
    contexts = [TripContext()] * trip_count
    labelled = LabelledTrips(trips, contexts, trips.last_segments, ends, spans, None, 1)
    indices = np.arange(trip_count)
    times = town_model.travel_times
    rng = np.random.default_rng(0)
    examples = generate_examples(
        choice, times, destination_model.prior, labelled, (indices, 0 * indices), rng
    )
    logits = examples.decode_features().of_cells[:, CellFeature.BASE_SCORE] - examples.log_inclusion
    estimates = np.exp(logits[:, 1:]).sum(axis=1)

    steps = cut_trips(town, trips, indices, 1 - examples.remaining_s / trips.duration)
    prefixes = summarize_steps(times, steps, contexts, [choice.base_model] * trip_count)
    cell_count = len(destination_model.prior.cell_positions)
    exact = destination_model.compute_posterior(choice.base_model, prefixes, contexts, cell_count)
    ratios = estimates / np.exp(exact.features.of_cells[:, CellFeature.BASE_SCORE]).sum(axis=1)
    assert ratios.mean() == pytest.approx(1, abs=0.04)


def test_the_time_mlps_recover_known_quantiles():
    rng = np.random.default_rng(0)
    features = rng.uniform(-1, 1, (2, 4000)).astype(np.float32)
    log_medians = 6 + 0.6 * features[0]
    remaining_s = np.exp(log_medians + rng.normal(0, 0.3, 4000)) - DURATION_SHIFT_S
    remaining_s[::5] = np.nan
    inputs = TimeInputs(features, np.full((3, 4000), 5.5))
    mlps = [mlp.flatten(np.arange(2)) for mlp in fit_time_mlps(inputs, remaining_s)]
    log_seconds = predict_log_seconds(mlps, inputs)
    expected = log_medians + 0.3 * np.array([[-1.2816], [0], [1.2816]])
    assert np.abs(log_seconds - expected).mean(axis=1).max() < 0.04
    assert fit_time_mlps(inputs, np.full(4000, np.nan)) == ()


@pytest.fixture
def without_optimizer_steps(monkeypatch):
    monkeypatch.setattr("irl_core.training.destination_mlp.run_adam", lambda _, start, *__: start)


def draw_examples(rng, max_value):
    """Return examples with random features, of which the driver's is 0."""
    examples = Examples.allocate(50)
    examples.trip_features[:] = rng.uniform(-1, max_value, examples.trip_features.shape)
    examples.cell_features[:] = 512 * rng.uniform(-1, max_value, examples.cell_features.shape)
    examples.cell_features[:, CellFeature.DRIVER_LIFT] = 0
    return examples


def randomize_weights(mlp, rng):
    return mlp.unpack_weights(rng.normal(0, 0.2, len(mlp.pack_weights())).astype(np.float32))


@pytest.mark.usefixtures("without_optimizer_steps")
def test_a_warm_start_begins_at_the_earlier_scores_whatever_the_feature_statistics():
    rng = np.random.default_rng(0)
    start = randomize_weights(fit_score_mlp(draw_examples(rng, 3)), rng)
    examples = draw_examples(rng, 1)
    features = examples.decode_features()

    def compute_scores(mlp):
        flat_mlp = mlp.flatten(CELL_INPUTS, TRIP_INPUTS)
        return compute_outputs(flat_mlp, features.of_cells.clip(-0.8), features.of_trips.clip(-0.5))

    mlp = fit_score_mlp(examples, start)
    np.testing.assert_allclose(compute_scores(mlp), compute_scores(start), atol=1e-3)
    assert not mlp.skip_weights[:, CELL_INPUTS[CellFeature.DRIVER_LIFT]].any()
    assert not compute_scores(fit_score_mlp(examples, start._replace(activation="tanh"))).any()


@pytest.mark.usefixtures("without_optimizer_steps")
def test_a_warm_start_begins_at_the_earlier_time_quantiles():
    rng = np.random.default_rng(0)
    features = rng.uniform(-1, 1, (2, 100)).astype(np.float32)
    inputs = TimeInputs(features, np.full((3, 100), 5.5))
    starts = fit_time_mlps(inputs._replace(features=3 * features), rng.uniform(0, 300, 100))
    starts = [randomize_weights(start, rng) for start in starts]
    mlps = fit_time_mlps(inputs, rng.uniform(0, 900, 100), starts)
    expected, actual = (
        predict_log_seconds([mlp.flatten(np.arange(2)) for mlp in ensemble], inputs)
        for ensemble in (starts, mlps)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("weight", [0.05, 0.4, 0.7, 0.95, 1])
@pytest.mark.parametrize("other_seconds", [1, 90, 5000])
def test_mixture_bounds_hold_the_quantiles_of_any_mixture(weight, other_seconds):
    rng = np.random.default_rng(0)
    component = rng.lognormal(np.log(100), 0.4, 100_000)
    mixture = np.where(rng.random(len(component)) < weight, component, other_seconds)
    levels = [0.1, 0.5, 0.9]
    lower_s, upper_s = np.array(compute_mixture_bounds(np.quantile(component, levels), weight))
    assert (0.98 * lower_s <= np.quantile(mixture, levels)).all()
    assert (np.quantile(mixture, levels) <= 1.02 * upper_s).all()
