"""A rewritten scan under differentiation.

JAX never multiplies a slope by a gradient that it knows to be zero, so an infinite slope in a state that the loss does
not use is harmless in the user's scan. A driver takes a gradient for all its states at once, and would make NaN of it.
So results that depend on different states take their derivatives from different runs, each of which passes gradients
through its own states alone. JAX drops the runs whose results go unused. Most cells need one run, as each of their
states feeds all the others. Splitting the scan does not replace the runs: `stop_gradient` or a comparison lets a state
feed another one without passing it a gradient.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxgru import _compat, _dispatch
from jaxgru._accelerate.body import Body, Value, operations_for
from jaxgru._accelerate.match import Match, match_cell
from jaxgru._accelerate.memory import Derivative
from jaxgru._accelerate.moved import tangents as symbolic
from jaxgru._accelerate.moved.tangents import Tangent
from jaxgru._accelerate.verdict import SplitScan
from jaxgru._cell.problem import Implementation
from jaxgru._pointwise import jaxprs

RunMatch = Callable[[Match, Sequence[Array], Derivative | None], list[Array]]  # It gives the scan's results.
_States = frozenset[Value]


class _Differentiated(NamedTuple):
    """The scan's results in one run, and their tangents."""

    values: list[Array]
    tangents: list[Array]


# Without a rule, a run cannot tell whether it is differentiated. So it takes the memory that is safe in both cases.
_PERHAPS = Derivative(perturbed=(), sharing=1)


def _meets_a_custom_vjp(match: Match, implementation: Implementation | None) -> bool:
    """Whether JAX differentiates a `custom_vjp` for a cell. The drivers take those on its path.

    Such a scan gets no rule. A `vmap` of a `custom_jvp` rule maps its tangents, which JAX cannot do for those of a
    `custom_vjp`, and a function that has been traced may meet a `vmap` at any later time.
    """
    if _dispatch.resolve_implementation(implementation) == "custom_vjp":
        return True
    return any(jaxprs.holds(operation.eqn, _compat.CUSTOM_VJPS) for operation in match.operations_outside())


def differentiable(
    run: RunMatch, match: Match, args: Sequence[Array], implementation: Implementation | None
) -> list[Array]:
    """The scan's results."""
    if _meets_a_custom_vjp(match, implementation):
        return _each_from_its_own_run(run, match, args)

    @jax.custom_jvp
    def scan(*args: Array) -> list[Array]:
        return run(match, args, None)

    def rule(args: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[list[Array], list[Tangent]]:
        given = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)}
        return _jvp(run, match, args, given)

    scan.defjvp(rule, symbolic_zeros=True)  # type: ignore[arg-type]
    return scan(*args)


def knowing_the_derivative(
    run: Callable[[Sequence[Array], Derivative | None], list[Array]],
    split: SplitScan,
    args: Sequence[Array],
    implementation: Implementation | None,
) -> list[Array]:
    """The results of a split scan, whose parts have rules of their own. `run` only learns what is differentiated."""
    body = split.unpacked.original
    cells = [part.means for part in split.parts if isinstance(part.means, Match)]
    others = [part.part.body for part in split.parts if not isinstance(part.means, Match)]
    in_others = [operation for other in others for operation in operations_for(other.results)]
    if any(_meets_a_custom_vjp(cell, implementation) for cell in cells) or not symbolic.allow_a_rule(in_others):
        return run(args, _PERHAPS)

    @jax.custom_jvp
    def scan(*args: Array) -> list[Array]:
        return run(args, None)

    def rule(args: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[list[Array], list[Tangent]]:
        positions = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        derivative = Derivative(positions, sharing=1, is_forward=_compat.is_in_forward_mode())
        function = jaxprs.of_only(lambda args: run(args, derivative), args, positions)
        values, found = jax.jvp(function, [args[i] for i in positions], [tangents[i] for i in positions])
        perturbed = {body.arguments[i] for i in positions}
        has_tangent = [not perturbed.isdisjoint(body.reached_by_gradients([x])) for x in body.results]
        each = zip(values, found, has_tangent, strict=True)
        return values, [tangent if has else _compat.no_tangent(value) for value, tangent, has in each]

    scan.defjvp(rule, symbolic_zeros=True)  # type: ignore[arg-type]
    return scan(*args)


def can_share_a_run(match: Match) -> bool:
    """Whether one run gives all of a cell's derivatives, so that it can run side by side with another cell."""
    body = match.body
    states = _States(body.new_states)
    needs_one_run = all(states & body.reached_by_gradients([x]) in (states, _States()) for x in body.results)
    return needs_one_run and symbolic.allow_a_rule(match.operations_outside())


def of_a_pair(
    together: Callable[[list[Array]], list[Array]],
    in_turn: Callable[[list[Array]], list[Array]],
    matches: Sequence[Match],
    args: list[Array],
) -> list[Array]:
    """The results of two cells that `can_share_a_run`. Both functions take their arguments one after the other.

    The cells run `in_turn` if some of their inputs have no tangents, and they need other matches for that.
    """

    def rule(primals: tuple[list[Array]], tangents: tuple[list[Tangent]]) -> tuple[list[Array], list[Tangent]]:
        (args,), (dargs,) = primals, tangents
        each = iter(dargs)
        perturbed = [{x for x in match.body.arguments if not isinstance(next(each), SymbolicZero)} for match in matches]
        pairs = zip(matches, perturbed, strict=True)
        keep_their_matches = all(_match_for(match, match.body.results, given) is match for match, given in pairs)
        return symbolic.jvp(together if keep_their_matches else in_turn, args, dargs)

    pair = jax.custom_jvp(together)
    pair.defjvp(rule, symbolic_zeros=True)  # type: ignore[arg-type]
    return pair(args)


def of_a_kept_loop(
    run: Callable[[Sequence[Array], Derivative | None], list[Array]], body: Body, args: Sequence[Array]
) -> list[Array]:
    """The results of a scan whose loop is kept, and has a rule of its own. `run` only learns what is differentiated."""
    if not symbolic.allow_a_rule(operations_for(body.results)):
        return run(args, _PERHAPS)

    @jax.custom_jvp
    def scan(*args: Array) -> list[Array]:
        return run(args, None)

    def rule(args: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[list[Array], list[Tangent]]:
        derivative = Derivative(symbolic.perturbed(tangents), sharing=1, is_forward=_compat.is_in_forward_mode())
        return symbolic.jvp(lambda args: run(args, derivative), args, tangents)

    scan.defjvp(rule, symbolic_zeros=True)  # type: ignore[arg-type]
    return scan(*args)


def _each_from_its_own_run(run: RunMatch, match: Match, args: Sequence[Array]) -> list[Array]:
    """The scan's results, for JAX to differentiate without a rule."""
    body = match.body
    states_behind_each = [_States(body.new_states) & body.reached_by_gradients([x]) for x in body.results]
    runs = list(dict.fromkeys(filter(None, states_behind_each))) or [_States()]
    results = {}
    for states in runs:
        served = [x for x, behind in zip(body.results, states_behind_each, strict=True) if behind <= states]
        own_match = _match_for(match, served, perturbed=set(body.arguments))
        results[states] = run(own_match, args, _PERHAPS._replace(sharing=len(runs)))
    return [results[behind or runs[0]][i] for i, behind in enumerate(states_behind_each)]


def _jvp(
    run: RunMatch, match: Match, args: Sequence[Array], tangents: dict[int, Array]
) -> tuple[list[Array], list[Tangent]]:
    body = match.body
    positions = list(tangents)
    perturbed = {body.arguments[i] for i in positions}
    reached_by_each = [body.reached_by_gradients([result]) for result in body.results]
    states_behind_each = [_States(body.new_states) & reached for reached in reached_by_each]

    # A run is known by the states that it passes gradients through. Any run gives a result that depends on no state.
    runs = sorted(dict.fromkeys(filter(None, states_behind_each)), key=len, reverse=True) or [_States()]
    largest = [states for states in runs if not any(states < other for other in runs)]
    finished: dict[_States, _Differentiated] = {}

    def run_through(states: _States) -> _Differentiated:
        if states not in finished:
            served = [x for x, behind in zip(body.results, states_behind_each, strict=True) if behind <= states]
            own_match = _match_for(match, served, perturbed)
            # JAX usually drops the smaller runs, so they share a second allowance and take none of the largest's.
            sharing = len(largest) if states in largest else len(runs) - len(largest)
            derivative = Derivative(positions, sharing, is_forward=_compat.is_in_forward_mode())
            function = jaxprs.of_only(lambda args: run(own_match, args, derivative), args, positions)
            varied = [args[i] for i in positions]
            finished[states] = _Differentiated(*jax.jvp(function, varied, list(tangents.values())))
        return finished[states]

    values = []
    result_tangents: list[Tangent] = []
    for i, behind in enumerate(states_behind_each):
        covering = next(states for states in largest if behind <= states)  # Values come from as few runs as will do.
        values.append(run_through(covering).values[i])
        if perturbed.isdisjoint(reached_by_each[i]):
            result_tangents.append(_compat.no_tangent(values[i]))
        else:
            result_tangents.append(run_through(behind or covering).tangents[i])
    return values, result_tangents


def _match_for(match: Match, served: Sequence[Value], perturbed: set[Value]) -> Match:
    """The match that passes only these results' gradients, and joins no input without a tangent to the gates."""
    body = match.body
    inputs_apart = {view.value for gate in match.gates.inputs_apart for view in gate.inputs}
    unperturbed = {value for value in inputs_apart if perturbed.isdisjoint(body.reached_by_gradients([value]))}
    if not unperturbed and body.reached_by_gradients(served) == match.reached:
        return match
    return match_cell(body, served, unperturbed)
