"""From a scan's equation to its `Body`: calls are inlined, and equal operations become one."""

import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal
from jax.typing import ArrayLike

from jaxgru import _compat
from jaxgru._accelerate import lines, restate
from jaxgru._accelerate.body import Body, Dependence, Operation, Value
from jaxgru._pointwise import jaxprs
from jaxgru._pointwise.jaxprs import AnyJaxpr, Atom

Unrolls = Callable[[JaxprEqn], bool]  # Says whether a scan within the body is replaced by its steps.
Restates = Callable[[Operation], restate.Restated | None]  # Gives the plainer form of an operation, if it takes one.

_numbers = itertools.count()  # All bodies count together, because the parts of a body share its fixed values.


def flatten(scan: JaxprEqn, unrolls: Unrolls = lambda _: False, restates: Restates = restate.restated) -> Body:
    body = _flatten(scan, unrolls, restates, untouched=())
    untouched = [i for i, old in enumerate(body.carry) if old is body.new_carry[i] or old.is_empty]
    return _flatten(scan, unrolls, restates, untouched) if untouched else body


def _flatten(scan: JaxprEqn, unrolls: Unrolls, restates: Restates, untouched: Collection[int]) -> Body:
    """`untouched` has the positions in the carry of the arrays that no step changes."""
    closed = _compat.body_of(scan)
    avals = _compat.avals(_compat.opened(closed)[0].invars)
    constant_count, carry_count = _compat.scan_counts(scan)
    dependences = [Dependence.FIXED] * constant_count
    dependences += [Dependence.FIXED if i in untouched else Dependence.CARRIED for i in range(carry_count)]
    dependences += [Dependence.TIME_VARYING] * (len(avals) - len(dependences))

    flattener = Flattener(unrolls, restates)
    arguments = [new_value(*pair, differentiable=True) for pair in zip(avals, dependences, strict=True)]
    results = flattener.inline(closed, arguments, callers=(), has_users_lines=True)
    carry = arguments[constant_count : constant_count + carry_count]
    return Body(
        arguments=arguments,
        carry=carry,
        new_carry=[old if i in untouched else results[i] for i, old in enumerate(carry)],
        ys=results[carry_count:],
        effects=flattener.effects,
        checkpointed=flattener.checkpointed,
    )


def new_value(aval: ShapedArray, dependence: Dependence, differentiable: bool) -> Value:
    is_inexact = hasattr(aval, "dtype") and jax.dtypes.issubdtype(aval.dtype, jnp.inexact)
    return Value(aval, dependence, differentiable and is_inexact, next(_numbers))


class Flattener:
    """Builds the operations of one body."""

    def __init__(self, unrolls: Unrolls = lambda _: False, restates: Restates = restate.restated) -> None:
        self.effects: list[Operation] = []
        self.checkpointed = False
        self._unrolls = unrolls
        self._restates = restates
        self._literals: dict[Hashable, Value] = {}
        self._results: dict[Hashable, list[Value]] = {}

    def inline(
        self, closed: AnyJaxpr, args: Sequence[Value], callers: tuple[JaxprEqn, ...], has_users_lines: bool
    ) -> list[Value]:
        """The results of a jaxpr. Unless it `has_users_lines`, messages give the lines of its callers."""

        def apply(eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
            origins = (eqn, *callers) if has_users_lines else callers
            return self._add(Operation(eqn, operands, [], origins))

        return jaxprs.interpret(closed, args, apply, self._constant)

    def replay(self, operation: Operation, operands: list[Value]) -> list[Value]:
        """The results of another body's operation, on operands of this one."""
        return self._add(Operation(operation.eqn, operands, [], operation.origins))

    def trace(self, function: Callable[..., Array], args: Sequence[Value], origins: tuple[JaxprEqn, ...] = ()) -> Value:
        """The result of a function of arrays."""
        closed = jax.make_jaxpr(lambda *arrays: function(*arrays))(*(x.aval for x in args))
        (result,) = self.inline(closed, args, origins, has_users_lines=False)
        return result

    def _constant(self, atom: Atom, array: ArrayLike) -> Value:
        (aval,) = _compat.avals([atom])
        value = new_value(aval, Dependence.FIXED, differentiable=isinstance(array, jax.core.Tracer))
        value.constant = array
        if isinstance(atom, Literal) and aval.shape == ():
            return self._literals.setdefault((aval, np.asarray(array).tobytes()), value)
        return value

    def _add(self, operation: Operation) -> list[Value]:
        """The operation's results."""
        eqn = operation.eqn
        if operation.name in _compat.CALLS:
            self.checkpointed |= operation.name in _compat.CHECKPOINTS
            called = _compat.body_of(eqn)
            return self.inline(called, operation.operands, operation.origins, lines.is_users_function(called))
        if operation.name == "scan" and operation.is_carried and self._unrolls(eqn):
            with eqn.ctx.manager:
                return self._unrolled(operation)
        if restated := self._restates(operation):
            return self.inline(restated.jaxpr, restated.arguments, operation.origins, has_users_lines=False)

        if any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects):
            self.effects.append(operation)
        differentiable = operation.name != "stop_gradient" and any(x.differentiable for x in operation.operands)
        for index, aval in enumerate(_compat.avals(eqn.outvars)):
            result = new_value(aval, operation.dependence, differentiable)
            result.source = operation
            result.index = index
            operation.results.append(result)
        if operation.name not in restate.SIMPLE:
            return operation.results
        # Flax casts its input once for each gate, and resets each state by its own copy of the flags.
        key = operation.name, *eqn.params.items(), *operation.operands
        return self._results.setdefault(key, operation.results)

    def _unrolled(self, scan: Operation) -> list[Value]:
        """The results of an inner scan, with its body inlined once for each step."""
        constant_count, carry_count = _compat.scan_counts(scan.eqn)
        constants = scan.operands[:constant_count]
        carry = scan.operands[constant_count : constant_count + carry_count]
        xs = scan.operands[constant_count + carry_count :]
        order = -1 if scan.eqn.params["reverse"] else 1
        ys_of_each_step = []
        for step in range(scan.eqn.params["length"])[::order]:
            now = [self.trace(partial(lax.index_in_dim, index=step, keepdims=False), [x], scan.origins) for x in xs]
            results = self.inline(_compat.body_of(scan.eqn), [*constants, *carry, *now], scan.origins, True)
            carry = results[:carry_count]
            ys_of_each_step.append(results[carry_count:])
        each_y = zip(*ys_of_each_step[::order], strict=True)
        return [*carry, *(self.trace(lambda *steps: jnp.stack(steps), y, scan.origins) for y in each_y)]
