"""The table of users' recurrences that the benchmark can time."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from jax import Array

import jaxgru
from benchmarks import normed_steps, steps
from benchmarks.steps import Arrays, Shapes, Widths


def _feature_shapes(widths: Widths) -> Shapes:
    return {"x": (widths.features,)}


class Recurrence(NamedTuple):
    """A scan, and what the benchmark must know to draw its arguments.

    Attributes:
        title: The name in tables.
        scan: `scan(weights, inputs, resets, unroll) -> ys`, in which the sequences are `(T, B, ...)`.
        weight_shapes: The shape of each weight.
        input_shapes: The shape of each input, after its axes `(T, B)`.
        layer_params: If a jaxgru layer computes the same, the linear map from the weights to that layer's parameters.
        weight_means: The mean of each random weight whose mean is not zero.
    """

    title: str
    scan: Callable[[Arrays, Arrays, Array, int], Array]
    weight_shapes: Callable[[Widths], Shapes]
    input_shapes: Callable[[Widths], Shapes] = _feature_shapes
    layer_params: Callable[[Arrays], jaxgru.ResetBeforeGRUParams | jaxgru.ProjectedLSTMParams] | None = None
    weight_means: Mapping[str, float] = {}


RECURRENCES = {
    "reset-before": Recurrence(
        "Reset-before GRU",
        steps.reset_before_gru,
        steps.reset_before_gru_shapes,
        layer_params=steps.reset_before_gru_params,
    ),
    "projected": Recurrence(
        "Projected LSTM", steps.projected_lstm, steps.projected_lstm_shapes, layer_params=steps.projected_lstm_params
    ),
    "leaky": Recurrence("Leaky neuron", steps.leaky_neuron, steps.leaky_neuron_shapes),
    "two-lstm": Recurrence("Two LSTM layers", steps.two_lstm_layers, partial(steps.stack_shapes, layers=2, gates=4)),
    "five-gru": Recurrence("Five GRU layers", steps.five_gru_layers, partial(steps.stack_shapes, layers=5, gates=3)),
    "ode": Recurrence("Neural ODE with RK4", steps.neural_ode, steps.neural_ode_shapes),
    "min-gru": Recurrence("minGRU", steps.min_gru, steps.min_gru_shapes),
    "advantages": Recurrence("Advantages", steps.advantages, lambda widths: {}, steps.transition_shapes),
    "norm-gru": Recurrence("Layer-norm GRU", normed_steps.layer_norm_gru, normed_steps.layer_norm_gru_shapes),
    "norm-lstm": Recurrence(
        "Layer-norm LSTM",
        normed_steps.layer_norm_lstm,
        normed_steps.layer_norm_lstm_shapes,
        weight_means={"gain_recurrent": -0.5},  # At its full gain the cell is chaotic, and no error could be checked.
    ),
    "heads": Recurrence("LSTM with 4 heads", normed_steps.lstm_with_heads, normed_steps.lstm_with_heads_shapes),
    "world": Recurrence(
        "World model", normed_steps.world_model, normed_steps.world_model_shapes, normed_steps.world_model_inputs
    ),
}
