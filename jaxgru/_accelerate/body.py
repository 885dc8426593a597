"""A scan's body as a flat graph of operations, and what each value in it depends on."""

import contextlib
import enum
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from jaxgru._accelerate import lines, obstacles
from jaxgru._accelerate.obstacles import Obstacle, Wording


class Dependence(enum.IntEnum):
    """What a value depends on. Fixed and time-varying values are *known*: they can be computed before the loop."""

    FIXED = 0  # The value is the same at every step.
    TIME_VARYING = 1  # The value depends on `xs`, but not on the carry.
    CARRIED = 2  # The value depends on the carry.


class _Dependent:
    dependence: Dependence

    @property
    def is_fixed(self) -> bool:
        return self.dependence == Dependence.FIXED

    @property
    def is_time_varying(self) -> bool:
        return self.dependence == Dependence.TIME_VARYING

    @property
    def is_carried(self) -> bool:
        return self.dependence == Dependence.CARRIED


@dataclass(eq=False)
class Value(_Dependent):
    """An array in the body: the result at `index` of `source`, or a `constant`, or else one of the body's arguments.

    Attributes:
        number: Values are numbered in the order in which they are computed.
    """

    aval: ShapedArray
    dependence: Dependence
    differentiable: bool
    number: int
    source: "Operation | None" = None
    index: int = 0
    constant: ArrayLike | None = None

    @property
    def is_empty(self) -> bool:
        return 0 in getattr(self.aval, "shape", ())


def sharded_axes(value: Value) -> list[int]:
    """The axes along which a mesh with explicit axes splits a value."""
    return [axis for axis, mesh_axes in enumerate(value.aval.sharding.spec) if mesh_axes]


@dataclass(eq=False)
class Operation(_Dependent):
    """An equation, on values.

    Attributes:
        origins: The equations that may know the user's line for this one: itself, and then the calls around it.
    """

    eqn: JaxprEqn
    operands: list[Value]
    results: list[Value]
    origins: tuple[JaxprEqn, ...]

    def __post_init__(self) -> None:
        self.dependence = max((value.dependence for value in self.operands), default=Dependence.FIXED)

    @property
    def name(self) -> str:
        return self.eqn.primitive.name


class NotACell(Exception):
    """What the step has and a cell has not. Its message follows the words "its step has".

    Args:
        what: A noun phrase, or one with its remedy.
        operation: The operation at fault, which gives the user's line.
    """

    def __init__(self, what: str | Wording, operation: Operation | None = None) -> None:
        if isinstance(what, str):
            what = Wording(what, obstacles.OFF_THE_PATH if operation else "")
        super().__init__(what.what)
        origins = operation.origins if operation else ()
        line = next(filter(None, map(lines.line_of, origins)), None)
        self.obstacles = [Obstacle(what.what, line, what.remedy)]

    def __str__(self) -> str:
        return obstacles.listed(self.obstacles)


class Refusals:
    """Gathers the obstacles of several checks, so that the user hears of them all at once."""

    def __init__(self) -> None:
        self._refusals: list[NotACell] = []

    def add(self, refusal: NotACell) -> None:
        self._refusals.append(refusal)

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        """A `NotACell` ends only the block that is within this context."""
        try:
            yield
        except NotACell as refusal:
            self.add(refusal)

    def raise_if_any(self) -> None:
        """Raises one `NotACell`, which has each distinct obstacle once."""
        if self._refusals:
            first = self._refusals[0]
            first.obstacles = list(dict.fromkeys(x for refusal in self._refusals for x in refusal.obstacles))
            raise first


class Body(NamedTuple):
    """One step of a scan. The *states* are the parts of the carry that change. The other parts are fixed values.

    Attributes:
        arguments: A value for each operand of the scan.
        effects: The operations that have side effects.
        checkpointed: Whether the user put any of the step under `jax.checkpoint`.
    """

    arguments: list[Value]
    carry: list[Value]
    new_carry: list[Value]
    ys: list[Value]
    effects: list[Operation]
    checkpointed: bool

    @property
    def results(self) -> list[Value]:
        """A value for each result of the scan."""
        return [*self.new_carry, *self.ys]

    @property
    def old_states(self) -> list[Value]:
        return [old for old, new in zip(self.carry, self.new_carry, strict=True) if old is not new]

    @property
    def new_states(self) -> list[Value]:
        return [new for old, new in zip(self.carry, self.new_carry, strict=True) if old is not new]

    def path(self) -> list[Operation]:
        """The operations that lead from one carry to the next, in order."""
        return [operation for operation in operations_for(self.new_carry) if operation.is_carried]

    def reached_by_gradients(self, results: Iterable[Value]) -> set[Value]:
        """The values that these results' gradients reach, in the same step or through the carry in an earlier one."""
        in_the_step_before = dict(zip(self.carry, self.new_carry, strict=True))
        reached = set()
        pending = list(results)
        while pending:
            value = pending.pop()
            if value in reached or not value.differentiable:
                continue
            reached.add(value)
            if value.source is not None:
                pending += value.source.operands
            elif value in in_the_step_before:
                pending.append(in_the_step_before[value])
        return reached


def operations_for(values: Iterable[Value], given: Collection[Value] = ()) -> list[Operation]:
    """The operations that compute these values from the `given` ones, in order."""
    found = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.source is not None and value.source not in found and value not in given:
            found.add(value.source)
            pending += value.source.operands
    return sorted(found, key=lambda operation: operation.results[0].number)
