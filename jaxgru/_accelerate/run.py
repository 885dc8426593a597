"""Running a matched scan: the work before the loop for all steps at once, then the drivers, then the work after it."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from numpy.typing import NDArray

from jaxgru import _compat
from jaxgru._accelerate import labels, one_launch
from jaxgru._accelerate.arrays import Bind, BodyArrays
from jaxgru._accelerate.body import Body, Value, operations_for
from jaxgru._accelerate.labels import Labels, labelled, size_of
from jaxgru._accelerate.match import Match
from jaxgru._accelerate.operands import Operands, concatenated
from jaxgru._accelerate.tiles import Tiled
from jaxgru._cell.cell import Extras
from jaxgru._cell.problem import Implementation, Inputs, Outputs, Weights
from jaxgru._dispatch import Explanation
from jaxgru._run.run import run_cell


def run(
    match: Match, steps: int, reverse: bool, args: Sequence[Array], implementation: Implementation | None, bind: Bind
) -> tuple[list[Array], Explanation]:
    """The results of this many steps of the scan. `bind` evaluates the equations that leave the loop."""
    arrays, operands = _before_the_loop(match, steps, args, bind)
    driver = _Driver(match, reverse, implementation)
    return _after_the_loop(match, arrays, driver(*operands)), driver.explanation


def run_pair(
    matches: Sequence[Match],
    steps: int,
    reverse: bool,
    args_of_each: Sequence[Sequence[Array]],
    implementation: Implementation | None,
    bind: Bind,
) -> tuple[list[Array], Explanation]:
    """`run` for two scans that have the same cell and sizes. It gives the first one's results, and then the other's."""
    each = zip(matches, args_of_each, strict=True)
    arrays, operands = zip(*(_before_the_loop(match, steps, args, bind) for match, args in each), strict=True)
    driver = _Driver(matches[0], reverse, implementation)
    first, second = map(jax.tree.leaves, operands)
    states = len(matches[0].cell.states)

    def flat_driver(leaves: list[Array]) -> list[Array]:
        return jax.tree.leaves(driver(*jax.tree.unflatten(jax.tree.structure(operands[0]), leaves)))

    if jax.tree.map(jax.typeof, operands[0]) == jax.tree.map(jax.typeof, operands[1]):
        both = one_launch.on_both(flat_driver, first, second)
        outputs = [Outputs(tuple(leaves[:states]), tuple(leaves[states:])) for leaves in both]
        reason = f"{driver.explanation.reason}; it shares its launches with another part"
        explanation = driver.explanation._replace(reason=reason)
    else:  # One has a bias that the other lacks, for example.
        outputs = list(itertools.starmap(driver, operands))
        explanation = driver.explanation
    return [x for results in map(_after_the_loop, matches, arrays, outputs) for x in results], explanation


def _before_the_loop(
    match: Match, steps: int, args: Sequence[Array], bind: Bind
) -> tuple[BodyArrays, tuple[Weights, Inputs]]:
    """The values that are known before the loop, and the drivers' arguments."""
    arrays = BodyArrays(match.body, args, steps, bind)
    arrays.compute([view.value for view in match.views()] + _known_values_for_outputs(match))
    operands = Operands(match, arrays)
    return arrays, (operands.weights(), operands.inputs())


def _after_the_loop(match: Match, arrays: BodyArrays, outputs: Outputs) -> list[Array]:
    """The scan's results."""
    body = match.body
    last_carry = {old: arrays[old] for old in body.carry}
    for old, last in zip(body.old_states, outputs.carry, strict=True):
        last_carry[old] = _with_axes(match, last, labels.state_axes(old.aval.shape, match.batch_rank), time=())
    for value, tiled in match.emitted.items():
        arrays[value] = _assembled(match, tiled, outputs.ys).astype(value.aval.dtype)
    arrays.compute(body.ys)
    results = [*last_carry.values(), *map(arrays.for_each_step, body.ys)]
    return with_types(results, body)


def _known_values_for_outputs(match: Match) -> list[Value]:
    """What the work after the loop reads besides the loop's outputs. It may share operations with the work before."""
    after_the_loop = [operation for operation in operations_for(match.body.ys, match.emitted) if operation.is_carried]
    read = [*match.body.ys, *(x for operation in after_the_loop for x in operation.operands)]
    return [x for x in read if not x.is_carried]


class _Driver:
    """A function that runs a match's cell. After a call, its `explanation` says how."""

    explanation: Explanation

    def __init__(self, match: Match, reverse: bool, implementation: Implementation | None) -> None:
        self._match = match
        self._reverse = reverse
        self._implementation = implementation

    def __call__(self, weights: Weights, inputs: Inputs) -> Outputs:
        if not self._match.gates.sets:
            return self._for_one_set(weights, inputs)
        # A sequence has the axis of sets after that of time.
        input_axes = Inputs(carry=0, xs=1, extras=Extras(per_step=1, constants=0))  # type: ignore[arg-type]
        output_axes = Outputs(carry=0, ys=1)  # type: ignore[arg-type]
        return jax.vmap(self._for_one_set, (0, input_axes), output_axes)(weights, inputs)

    def _for_one_set(self, weights: Weights, inputs: Inputs) -> Outputs:
        outputs, self.explanation = run_cell(
            self._match.cell,
            weights,
            inputs,
            reverse=self._reverse,
            precision=self._match.gates.precision,  # type: ignore[arg-type]
            implementation=self._implementation,
            sequence_dtype=self._match.dtype,
        )
        return outputs


def _with_axes(match: Match, tile: Array, axes: Sequence[Labels], time: tuple[int, ...]) -> Array:
    """One of the drivers' results, with these labels on its axes after `time`."""
    wanted = [label for axis in axes for label in axis]
    order = labelled(*match.gates.sets, *match.rows, *labels.divided_like(labels.units(tile.shape[-1]), wanted))
    x = tile.reshape((*time, *(label.size for label in order)))
    if len(order) > len(wanted):  # The result of a reduction is the same in all the units of a group.
        x = x[..., 0]
    x = x.transpose([*range(len(time)), *(len(time) + order.index(label) for axis in axes for label in axis)])
    return x.reshape((*time, *map(size_of, axes)))


def _assembled(match: Match, tiled: Tiled, ys: Sequence[Array]) -> Array:
    """An emitted value at every step, from the cell's outputs."""

    def block(positions: NDArray[np.int_], axis: int) -> Array:
        if positions.ndim == 0:
            y = ys[int(positions)]
            return _with_axes(match, y, tiled.axes, time=y.shape[:1])
        return concatenated([block(part, axis + 1) for part in positions], axis)

    return block(tiled.nodes, axis=1)


def with_types(results: Sequence[Array], body: Body) -> list[Array]:
    """A scan's results, each with the type that the scan would have given it."""
    return list(map(with_type, results, body.carry + body.ys))


def with_type(x: Array, like: Value) -> Array:
    """One step of a value or all its steps, in its dtype and, on a mesh with explicit axes, with its sharding."""
    aval = like.aval
    if not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
        x = jnp.asarray(x, aval.dtype)
    if aval.weak_type:
        x = lax.convert_element_type_p.bind(x, new_dtype=aval.dtype, weak_type=True, sharding=None)
    spec = PartitionSpec(*[None] * (x.ndim - aval.ndim), *aval.sharding.spec)
    return x if tuple(jax.typeof(x).sharding.spec) == tuple(spec) else _compat.reshard(x, spec)
