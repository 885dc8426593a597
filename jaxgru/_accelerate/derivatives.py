"""A rewritten scan under differentiation.

JAX never multiplies a slope by a gradient that it knows to be zero, so an infinite slope in a state that the loss does
not use is harmless in the user's scan. A driver takes a gradient for all its states at once, and would make NaN of it.
So results that depend on different states take their derivatives from different runs, each of which passes gradients
through its own states alone. JAX drops the runs whose results go unused. Most cells need one run, as each of their
states feeds all the others.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxgru import _compat
from jaxgru._accelerate.gates import Plan, plan_of
from jaxgru._accelerate.step import Value, reaching

# From a plan, the scan's operands and the positions of those that have tangents, if any do, to the scan's results.
Run = Callable[[Plan, Sequence[Array], Sequence[int]], list[Array]]
States = frozenset[Value]


def differentiable(run: Run, plan: Plan, args: Sequence[Array]) -> list[Array]:
    """The scan's results."""

    @jax.custom_jvp
    def scan(*args: Array) -> list[Array]:
        return run(plan, args, ())

    def rule(args: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Array], list[Any]]:
        return _jvp(run, plan, args, {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)})

    scan.defjvp(rule, symbolic_zeros=True)
    return scan(*args)


def _jvp(run: Run, plan: Plan, args: Sequence[Array], tangents: dict[int, Array]) -> tuple[list[Array], list[Any]]:
    step = plan.step
    results = [*step.new_carry, *step.ys]
    perturbed = {step.arguments[i] for i in tangents}
    states_of = [_states_behind(plan, result) for result in results]
    has_tangent = [not perturbed.isdisjoint(reaching(step, [result])) for result in results]

    # Any run gives a result that depends on no state. The values come from as few runs as will do.
    groups = sorted(dict.fromkeys(filter(None, states_of)), key=len, reverse=True) or [States()]
    value_from = [next(group for group in groups if states <= group) for states in states_of]
    tangent_from = [states or groups[0] for states in states_of]

    def differentiate(group: States) -> tuple[list[Array], list[Array]]:
        served = [result for result, states in zip(results, states_of, strict=True) if states <= group]
        own_plan = _plan_for(plan, served, perturbed)

        def function(varied: dict[int, Array]) -> list[Array]:
            return run(own_plan, [varied.get(i, x) for i, x in enumerate(args)], list(tangents))

        return jax.jvp(function, ({i: args[i] for i in tangents},), (tangents,))

    needed = {*value_from, *(group for group, wanted in zip(tangent_from, has_tangent, strict=True) if wanted)}
    runs = {group: differentiate(group) for group in groups if group in needed}
    values = [runs[group][0][i] for i, group in enumerate(value_from)]
    return values, [
        runs[group][1][i] if has_tangent[i] else _compat.no_tangent(values[i]) for i, group in enumerate(tangent_from)
    ]


def _states_behind(plan: Plan, result: Value) -> States:
    """The new states that a result's gradient reaches."""
    return frozenset(new for _, new in plan.step.states()) & reaching(plan.step, [result])


def _plan_for(plan: Plan, served: Sequence[Value], perturbed: set[Value]) -> Plan:
    """The plan that passes only these results' gradients, and joins no input without a tangent to the gates."""
    step = plan.step
    apart = {view.value for gate in plan.input_gates[plan.cell.summed :] for view in gate.inputs}
    unperturbed = {value for value in apart if perturbed.isdisjoint(reaching(step, [value]))}
    if not unperturbed and reaching(step, served) == plan.useful:
        return plan
    return plan_of(step, served, unperturbed)
