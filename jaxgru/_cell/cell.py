"""The contract between a recurrent cell and the drivers, which are the scans and the kernels.

A cell is data. Its step is a list of *stages*, each a matmul by fixed weights, with pointwise work before, between
and after them:

    for k in range(len(stages)):
        product[k] = operand[k] @ w_hh[k] + b_hh[k]      # operand[k] is pointwise work on what came before
    gates = merge(x @ w_ih + b_ih, product)
    state, outputs = pointwise work on the state and the gates

A GRU has one stage, an LSTM with a projection two, and a leaky neuron none. The cell holds only the pointwise work,
as one program for each direction. The drivers own the matmuls, the biases, the loop and the memory.

Each value in those programs is a *tile*: one number for each row and unit. Tiles may differ in width, and pointwise
work combines only tiles of one width. A *gate* is a tile of pre-activations.

The programs may also hold `reductions`, such as the sums of a layer norm. Each takes a row's units, or groups of them,
and gives a tile again.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

from jaxgru._pointwise import lowering
from jaxgru._pointwise.function import Function
from jaxgru._pointwise.program import Node, Nodes

T = TypeVar("T")


class Matmul(NamedTuple):
    """A stage: one tile, the *operand*, times weights of shape `(weight_rows, gates * gate_width)`.

    Attributes:
        summed: How many of its first gates are added to input gates. The rest stay apart.
        groups: If there are several, the weights are block-diagonal. See `blocks`.
    """

    operand_width: int
    gate_width: int
    gates: int
    summed: int
    groups: int = 1

    @property
    def weight_rows(self) -> int:
        return self.operand_width // self.groups

    @property
    def apart(self) -> int:
        return self.gates - self.summed


class Gates(NamedTuple, Generic[T]):
    """A step's gates, or something for each group of them.

    Attributes:
        of_inputs: Those that the input feeds: first each stage's summed gates, then those of the input alone.
        apart: For each stage, those that it feeds alone.
    """

    of_inputs: T
    apart: tuple[T, ...]


class Extras(NamedTuple, Generic[T]):
    """Whatever else the pointwise work reads, such as masks and peephole weights, or something for each of them.

    Attributes:
        per_step: Arrays of shape (T, B, width), or *flags* of shape (T, B, 1). They hold booleans or floats.
        constants: Arrays of shape (B, width), which are the same at every step.
    """

    per_step: tuple[T, ...] = ()
    constants: tuple[T, ...] = ()


@dataclass(frozen=True)
class Extra:
    """One of the extras. The gradient of a flag is a whole tile of this width, which the drivers' caller sums."""

    width: int
    is_flag: bool = False


class ForwardArguments(NamedTuple):
    states: Nodes
    gates: Gates[Nodes]
    extras: Extras[Node]


class ForwardResults(NamedTuple):
    """A stage's operand depends only on the gates of earlier stages. The first depends on no gate at all.

    Attributes:
        saved: What the backward step needs besides the operands, the gates and the extras.
    """

    operands: Nodes
    states: Nodes
    outputs: Nodes
    saved: Nodes


class BackwardArguments(NamedTuple):
    """The forward step's values, and the cotangents of its results.

    Attributes:
        doperands: For each stage, the gradients of its gates times its transposed weights.
    """

    saved: Nodes
    operands: Nodes
    gates: Gates[Nodes]
    extras: Extras[Node]
    dstates: Nodes
    doutputs: Nodes
    doperands: Nodes


class BackwardResults(NamedTuple, Generic[T]):
    """The gradients of the forward step's arguments. Those of a stage's gates depend only on later `doperands`."""

    dstates: tuple[T, ...]
    dgates: Gates[tuple[T, ...]]
    dextras: Extras[T]


class Perturbed(NamedTuple):
    """Which of a call's arguments have a tangent.

    Attributes:
        inputs: Whether the inputs, their weights or their bias have one.
        stages: For each stage, whether its weights or its bias have one.
    """

    states: tuple[bool, ...]
    inputs: bool
    stages: tuple[bool, ...]
    extras: Extras[bool]


@dataclass(frozen=True)
class Cell:
    """A recurrent cell. Cells that compute the same are equal, so a cell can be a static argument.

    Attributes:
        name: An identifier, for messages and the names of kernels.
        states, outputs, saved: The width of each of these tiles.
        input_gates: The number of gates that the input feeds. There is at least one.
        input_width: The width of each of those.
        valid: The position among the per-step extras of a flag that is false in the padding, if there is one. A padded
            step keeps the state and its gradient, and all its other results are zero, whatever its gates hold. So a
            driver may skip it.
        finite_at_zero: Whether the cell is sure to be finite on zeros, which fill the lanes past a tile's last unit.
    """

    name: str
    states: tuple[int, ...]
    outputs: tuple[int, ...]
    saved: tuple[int, ...]
    input_gates: int
    input_width: int
    stages: tuple[Matmul, ...]
    extras: Extras[Extra]
    forward: Function[ForwardArguments, ForwardResults] = field(repr=False)
    backward: Function[BackwardArguments, BackwardResults[Node]] = field(repr=False)
    valid: int | None = None
    finite_at_zero: bool = False

    @functools.cached_property
    def widths(self) -> frozenset[int]:
        """The widths of all its tiles."""
        of_stages = (width for stage in self.stages for width in (stage.operand_width, stage.gate_width))
        return frozenset((*self.states, *self.outputs, self.input_width, *of_stages))

    @property
    def widest(self) -> int:
        return max(self.widths)

    @property
    def has_reductions(self) -> bool:
        return bool(self.forward.program.reductions)

    @property
    def has_blocks(self) -> bool:
        """Whether any stage's weights are block-diagonal."""
        return any(stage.groups > 1 for stage in self.stages)

    @property
    def gate_count(self) -> int:
        return self.input_gates + sum(stage.apart for stage in self.stages)

    @property
    def gate_columns(self) -> int:
        """The number of pre-activations in one row of one step."""
        return self.input_gates * self.input_width + sum(stage.apart * stage.gate_width for stage in self.stages)

    def weight_count(self, features: int | None) -> int:
        """The number of weights in the stages' matrices, and in a `w_ih` with this many rows, if there is one."""
        of_stages = sum(stage.weight_rows * stage.gates * stage.gate_width for stage in self.stages)
        return of_stages + (features or 0) * self.input_gates * self.input_width

    @property
    def summed_gates(self) -> list[slice]:
        """For each stage, the input gates to which it adds its summed gates."""
        bounds = itertools.accumulate((stage.summed for stage in self.stages), initial=0)
        return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]

    def merge(
        self, projected: Sequence[T], products: Sequence[Sequence[T]], add: Callable[[T, T], T] = operator.add
    ) -> Gates[tuple[T, ...]]:
        """The gates, from the tiles of the input's projection and those of each stage's product."""
        of_inputs = list(projected)
        for summed, product in zip(self.summed_gates, products, strict=True):
            of_inputs[summed] = map(add, of_inputs[summed], product)
        apart = (tuple(product[stage.summed :]) for stage, product in zip(self.stages, products, strict=True))
        return Gates(tuple(of_inputs), tuple(apart))

    def by_stage(self, gates: Gates[tuple[T, ...]]) -> list[tuple[T, ...]]:
        """For each stage, the gates that it feeds, in the order of its weights' columns."""
        return [gates.of_inputs[summed] + apart for summed, apart in zip(self.summed_gates, gates.apart, strict=True)]

    def valid_among(self, extras: Extras[T]) -> T | None:
        return None if self.valid is None else extras.per_step[self.valid]

    @functools.cached_property
    def kernel_obstacle(self) -> str | None:
        """Why the kernels cannot run this cell's pointwise work, if they cannot."""
        return lowering.kernel_obstacle(self.forward.program, self.backward.program)

    @functools.cached_property
    def differentiated(self) -> "Cell":
        """The cell for a pass under differentiation. It computes the same, but its own derivative may differ."""
        return replace(self, forward=self.forward.differentiated())

    def for_tangents(self, perturbed: Perturbed) -> tuple["Cell", tuple[bool, ...]]:
        """The cell for a derivative by these arguments alone, and whether each state and output then has a tangent.

        Forward mode would multiply any other slope by zero, and that slope may be infinite.
        """
        return _for_tangents(self, perturbed)


@functools.lru_cache(maxsize=256)
def _for_tangents(cell: Cell, perturbed: Perturbed) -> tuple[Cell, tuple[bool, ...]]:
    projected = [perturbed.inputs] * cell.input_gates
    products = [[has] * stage.gates for has, stage in zip(perturbed.stages, cell.stages, strict=True)]
    gates = cell.merge(projected, products, operator.or_)
    backward = cell.backward.keeping(BackwardResults(perturbed.states, gates, perturbed.extras))

    # A result has a tangent if the gradient of any perturbed argument depends on its cotangent.
    read = backward.arguments_read()
    states = tuple(map(operator.or_, perturbed.states, read.dstates))
    stages = tuple(map(operator.or_, perturbed.stages, read.doperands))
    if (states, stages) != (perturbed.states, perturbed.stages):  # Those hand their tangents on.
        return _for_tangents(cell, perturbed._replace(states=states, stages=stages))
    return replace(cell, backward=backward), (*states, *read.doutputs)
