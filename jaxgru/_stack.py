"""What the NNX and linen modules share: their options, and running layers in a stack and in both directions."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, Unpack, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jaxgru import _devices, _params
from jaxgru._api import calls, carries, checks, episodes, init, overlap
from jaxgru._api.calls import Pointwise
from jaxgru._api.carries import Carry, CarryLike
from jaxgru._cell.problem import Arrays
from jaxgru._dispatch import Explanation, Implementation
from jaxgru._params import Params

Tree = TypeVar("Tree")
Variables = Mapping[str, Any]  # Flax's nested mappings of arrays.


@dataclass(kw_only=True, unsafe_hash=True)
class Options(init.InitOptions):
    """The options of every module, cells included. `docs/api.md` describes them.

    A pickle from before an option existed takes the class's value, so each option needs a plain default.
    """

    projected_inputs: bool = False
    dtype: DTypeLike | None = None
    fast_activations: bool = False
    precision: PrecisionLike = None
    implementation: Implementation | None = None
    gate_fn: Pointwise | None = None
    activation_fn: Pointwise | None = None


class CellKeywords(init.InitKeywords, calls.StepOptions, total=False):
    """`Options`, as the keyword arguments of an NNX module."""

    projected_inputs: bool
    dtype: DTypeLike | None
    param_dtype: DTypeLike
    kernel_init: init.Initializer | None
    recurrent_kernel_init: init.Initializer | None
    bias_init: init.Initializer | None
    reset_after: bool
    projection_features: int | None
    forget_bias: float


class Dropouts(NamedTuple):
    """One call's dropout. Each function drops random elements of an array and scales the rest. `None` is no dropout.

    Attributes:
        between_layers: For the outputs of each layer but the last.
        recurrent: For the state, where it enters the recurrent matmul.
    """

    between_layers: Callable[[Array], Array] | None = None
    recurrent: Callable[[Array], Array] | None = None


@dataclass(frozen=True)
class Stack:
    """All of a module but its parameters. As in `Options`, a new field needs a plain default, for older pickles.

    Parameters, names and carries are listed in PyTorch's order: each layer's forward direction, then its reverse. An
    `index` below is a position in that order.
    """

    kind: type[Params]  # `GRUParams` or `LSTMParams`. The options may choose a variant of that class.
    hidden_features: int
    options: Options
    num_layers: int = 1
    bidirectional: bool = False
    dropout: float = 0.0
    reverse: bool = False
    time_major: bool = True
    remat: bool = False
    recurrent_dropout: float = 0.0

    def __post_init__(self) -> None:
        checks.count("hidden_features", self.hidden_features)
        checks.count("num_layers", self.num_layers)
        init.variant_of(self.kind, self.options)
        if checks.switch("bidirectional", self.bidirectional) and self.reverse:
            raise ValueError("reverse must be False in a bidirectional layer, which already runs both ways.")
        if self.bidirectional and self.options.projected_inputs:
            raise ValueError(
                "projected_inputs must be False in a bidirectional layer: each direction has its own w_ih."
            )
        checks.rate("dropout", self.dropout)
        checks.rate("recurrent_dropout", self.recurrent_dropout)
        if self.options.dtype is not None and jnp.dtype(self.options.dtype) not in _params.FLOATS:
            raise TypeError(f"dtype must be None or a float of 16, 32 or 64 bits, but got {self.options.dtype}.")
        if self.dropout and self.num_layers == 1:
            warnings.warn(
                "dropout acts between layers, so with num_layers=1 it does nothing. For dropout within a layer, pass"
                " recurrent_dropout.",
                stacklevel=5,
            )

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def variant(self) -> type[Params]:
        return init.variant_of(self.kind, self.options)

    @property
    def state_widths(self) -> tuple[int, ...]:
        """The width of each array of the carry. The last array is `h`, which is also one direction's output."""
        widths = [self.hidden_features for _ in _params.initial_fields(self.kind)]
        if self.options.projection_features:
            widths[-1] = self.options.projection_features
        return tuple(widths)

    @property
    def _output_features(self) -> int:
        """The width of a layer's outputs, with its directions side by side."""
        return self.directions * self.state_widths[-1]

    @property
    def names(self) -> list[str]:
        """Each layer's and direction's name in the parameter tree."""
        suffixes = ("", "_reverse") if self.bidirectional else ("",)
        return [f"layer_{layer}{suffix}" for layer in range(self.num_layers) for suffix in suffixes]

    def initializers(
        self, index: int, in_features: int | None, draws_b_hn: bool = True
    ) -> dict[str, Callable[[Array], init.Drawn]]:
        """How to draw the parameters of the `index`-th name, in a stack whose inputs have `in_features`."""
        if index >= self.directions:
            in_features = self._output_features
        elif self.options.projected_inputs:
            in_features = None
        return init.field_initializers(self.kind, in_features, self.hidden_features, self.options, draws_b_hn)

    def params(self, fields: Mapping[str, Array]) -> Params:
        """These arrays in the stack's params class, with `None` for each field that is missing."""
        return self.variant._make(fields.get(name) for name in self.variant._fields)

    def initialize_carry(self, layers: Sequence[Params], batch_shape: int | Sequence[int]) -> Carry:
        """The initial carry for a batch of this shape. Of `layers`, only the initial states are read."""
        batch = checks.batch_shape(batch_shape)
        dtype = self.options.param_dtype if self.options.dtype is None else self.options.dtype
        state_dtype = calls.promoted(jnp.dtype(dtype), jnp.dtype("float32"))
        states = [self._cast(_params.initial_states(params)) for params in layers]
        return self._join([carries.initial(learned, self.state_widths, batch, state_dtype) for learned in states])

    def __call__(
        self,
        layers: Sequence[Params],
        dropouts: Dropouts,
        carry: CarryLike | None,
        xs: ArrayLike,
        reset: ArrayLike | None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        step: bool = False,
    ) -> tuple[Carry, Array]:
        """Runs the stack on a sequence, or on one step."""
        if step and (self.bidirectional or self.reverse):
            which = "bidirectional" if self.bidirectional else "reversed"
            raise ValueError(f"step cannot run a {which} layer, which needs the whole sequence. Call the layer on it.")
        ys = self._cast(checks.inputs(xs, layers[0], carry, step, self.time_major))
        initial_carries = self._split(carry)

        def prepare(index: int, inputs: checks.ArrayOrShape) -> calls.CheckedCall:
            starts = episodes.ends(reset, lengths, mask, self.time_major) if index % self.directions else reset
            options = self._call_options(index) | {"lengths": lengths, "mask": mask}
            options["remat"] = not step and self.remat
            params = self._cast_params(layers[index])
            drops_state = dropouts.recurrent is not None
            return calls.prepare(
                self.kind, params, initial_carries[index], inputs, starts, step=step, drops_state=drops_state, **options
            )

        prepared = self._prepare_each(prepare, ys)
        in_turn, chunks = self._overlap(prepared)
        states: list[Arrays] = []
        for forward_index in range(0, in_turn, self.directions):
            if forward_index > 0 and dropouts.between_layers is not None:
                ys = dropouts.between_layers(ys)
            directions = prepared[forward_index : forward_index + self.directions]
            each = [(call.plan, self._with_dropout_scale(call, dropouts)._replace(xs=ys)) for call in directions]
            last_states, outputs = zip(*calls.each_direction(*each), strict=True)
            states += last_states
            ys = jnp.concatenate(outputs, axis=-1)
        if chunks is not None:
            upper_states, ys = self._run_overlapping(prepared, in_turn, chunks, dropouts, ys)
            states += upper_states
        return carries.like(carry, self._join(list(map(carries.from_state, states)))), ys

    def _prepare_each(
        self, prepare: Callable[[int, checks.ArrayOrShape], calls.CheckedCall], xs: checks.ArrayOrShape
    ) -> list[calls.CheckedCall]:
        """`prepare(index, inputs)` for each name. The inputs of the layers above the first are only shapes."""
        prepared = [prepare(index, xs) for index in range(self.directions)]
        for forward_index in range(self.directions, len(self.names), self.directions):
            dtype = calls.promoted([call.plan.spec.problem.dtype for call in prepared[-self.directions :]])
            inputs = jax.ShapeDtypeStruct((*prepared[0].arguments.xs.shape[:-1], self._output_features), dtype)
            with jax.default_device(_devices.locate(xs)):
                prepared += [prepare(forward_index + direction, inputs) for direction in range(self.directions)]
        return prepared

    def _overlap(self, prepared: Sequence[calls.CheckedCall]) -> tuple[int, int | None]:
        """How many of the calls run in turn, and in how many chunks of time the layers above those overlap."""
        # The slopes of a user's own functions may be infinite, which would make NaN of an idle slot's zero gradient.
        has_own_functions = self.options.gate_fn is not None or self.options.activation_fn is not None
        if not self.bidirectional and not has_own_functions:
            for in_turn in (0, 1):  # The first layer may be unlike the others.
                if chunks := overlap.chunks_for(prepared[in_turn:]):
                    return in_turn, chunks
        return len(prepared), None

    def _run_overlapping(
        self, prepared: Sequence[calls.CheckedCall], first: int, chunks: int, dropouts: Dropouts, xs: Array
    ) -> tuple[Sequence[Arrays], Array]:
        """Runs the layers from the `first` on. They draw their dropout in the same order as they would in turn."""
        layers = []
        input_scales = []
        for index, call in enumerate(prepared[first:], first):
            scale = None
            if index > 0 and dropouts.between_layers is not None:
                scale = dropouts.between_layers(jnp.ones(call.arguments.xs.shape, call.plan.spec.problem.state_dtype))
            input_scales.append(scale)
            layers.append(self._with_dropout_scale(call, dropouts)._replace(xs=xs))
        return overlap.run(prepared[-1].plan, chunks, layers, input_scales)

    def _with_dropout_scale(self, call: calls.CheckedCall, dropouts: Dropouts) -> calls.Arguments:
        """The call's arguments, with a new draw of any recurrent dropout for each of its rows."""
        if dropouts.recurrent is None:
            return call.arguments
        batch = [size for axis, size in enumerate(call.arguments.xs.shape[:-1]) if axis != call.plan.time_axis]
        ones = jnp.ones((*batch, self.state_widths[-1]), call.plan.spec.problem.state_dtype)
        return call.arguments._replace(dropout_scale=dropouts.recurrent(ones))

    def explain(
        self,
        layers: Sequence[Params],
        drops_state: bool,
        carry: CarryLike | None,
        xs: checks.ArrayOrShape,
        reset: ArrayLike | None,
        **overrides: Unpack[calls.SequenceOptions],
    ) -> dict[str, Explanation]:
        """The implementation that each layer and direction takes, by its name. The arrays may be only shapes."""
        given = checks.floating("xs", xs)
        layers = [jax.eval_shape(self._cast_params, params) for params in layers]
        initial_carries = jax.eval_shape(self._split, carry)
        inputs = given if self.options.dtype is None else jax.ShapeDtypeStruct(given.shape, self.options.dtype)

        def prepare(index: int, inputs: checks.ArrayOrShape) -> calls.CheckedCall:
            options = self._call_options(index) | overrides
            initial = initial_carries[index]
            return calls.prepare(self.kind, layers[index], initial, inputs, reset, drops_state=drops_state, **options)

        with jax.default_device(_devices.locate(given)):
            prepared = self._prepare_each(prepare, inputs)
        in_turn, chunks = self._overlap(prepared)
        explanations = [call.explanation for call in prepared[:in_turn]]
        if chunks is not None:
            explanations += [overlap.explanation(prepared[in_turn:], chunks)] * (len(prepared) - in_turn)
        return dict(zip(self.names, explanations, strict=True))

    def _call_options(self, index: int) -> calls.SequenceOptions:
        """The keyword arguments of `gru` for the `index`-th name."""
        return calls.SequenceOptions(
            reverse=self.reverse or index % self.directions > 0,
            time_major=self.time_major,
            remat=self.remat,
            fast_activations=self.options.fast_activations,
            precision=self.options.precision,
            implementation=self.options.implementation,
            gate_fn=self.options.gate_fn,
            activation_fn=self.options.activation_fn,
        )

    def _cast(self, tree: Tree) -> Tree:
        if self.options.dtype is None:
            return tree
        return jax.tree.map(lambda x: jnp.asarray(x, self.options.dtype), tree)

    def _cast_params(self, params: Params) -> Params:
        if self.options.dtype is None:
            return params
        # The weights are checked here, because the cast would hide quantised ones from the call's own checks.
        for name, x in params._asdict().items():
            if x is not None:
                checks.weights(f"params.{name}", x)
        return self._cast(params)

    def _split(self, carry: CarryLike | None) -> list[CarryLike | None]:
        """Each layer's and direction's carry."""
        count = len(self.names)
        widths = self.state_widths
        given = carries.in_order(carry)
        if given is None or count == 1:
            return [given] * count
        states = [given] if len(widths) == 1 else cast(Sequence[ArrayLike], given)
        if len(widths) > 1 and not _is_pair_of_arrays(states):
            raise TypeError(
                f"carry must be a tuple (c, h) of two arrays, each with a leading axis of {count} layers times"
                f" directions, but got {checks.describe(given)}.{checks.USUAL_CARRIES} To build one, join the layers'"
                " states with `jnp.stack`."
            )
        arrays = [checks.floating("carry", state) for state in states]
        for x, width in zip(arrays, widths, strict=True):
            if len(x.shape) < 2 or x.shape[0] != count:
                raise ValueError(
                    f"carry must have shape ({count}, *batch, {width}), with a leading axis of layers times"
                    f" directions, but got {x.shape}.{checks.USUAL_CARRIES}"
                )
        return [carries.from_state([x[index] for x in arrays]) for index in range(count)]

    def _join(self, layer_carries: list[Carry]) -> Carry:
        """Undoes `_split`."""
        if len(layer_carries) == 1:
            return layer_carries[0]
        return jax.tree.map(lambda *states: jnp.stack(states), *layer_carries)


def _is_pair_of_arrays(states: object) -> bool:
    """Nested lists do not count, since with two layers a pair of lists looks like a list of pairs."""
    if not isinstance(states, tuple | list) or len(states) != 2:
        return False
    return not any(isinstance(state, tuple | list) for state in states)


class Layers(NamedTuple):
    """A module as `explain` sees it. Of the parameters, only the shapes and dtypes are read.

    Attributes:
        drops_state: Whether recurrent dropout is on.
    """

    stack: Stack
    params: Sequence[Params]
    drops_state: bool = False
