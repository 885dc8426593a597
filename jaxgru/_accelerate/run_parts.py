"""Running a split scan: its parts in order, each by the best means."""

from collections.abc import Sequence
from typing import cast

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxgru import _compat
from jaxgru._accelerate import derivatives, passengers, run
from jaxgru._accelerate.arrays import Bind, BodyArrays, one_step
from jaxgru._accelerate.body import Body, Value
from jaxgru._accelerate.match import Match
from jaxgru._accelerate.memory import Derivative
from jaxgru._accelerate.moved import run as moved
from jaxgru._accelerate.moved.costs import Setting
from jaxgru._accelerate.pairs import Turns
from jaxgru._accelerate.passengers import Delay, WordCell
from jaxgru._accelerate.split import Part
from jaxgru._accelerate.verdict import JudgedPart, SplitScan
from jaxgru._cell.problem import Implementation
from jaxgru._dispatch import Explanation


def run_parts(
    split: SplitScan,
    turns: Turns,
    setting: Setting,
    steps: int,
    args: Sequence[Array],
    implementation: Implementation | None,
    bind: Bind,
) -> tuple[list[Array], list[Explanation | None]]:
    """The results of this many steps of the scan, and for each part how it ran, unless as a plain scan."""
    body = split.unpacked.body
    given = dict(zip(body.arguments, split.unpacked.arguments(args), strict=True))
    sequences = {x: array for x, array in given.items() if x.is_time_varying}
    last = {old: given[old] for old in body.carry}
    explanations: dict[int, Explanation | None] = {}

    def args_of(part: Part) -> list[Array]:
        first = [jnp.reshape(given[x], own.aval.shape) for x, own in zip(part.states, part.body.carry, strict=True)]
        return [*(given[x] for x in part.fixed), *first, *(sequences[x] for x in part.sequences)]

    for turn in turns:
        judged = [split.parts[position] for position in turn]
        args_of_each = [args_of(each.part) for each in judged]
        if len(turn) == 1:
            results, explanation = _run_part(judged[0], setting, steps, args_of_each[0], implementation, bind)
        else:
            matches = [cast(Match, each.means) for each in judged]
            results, explanation = _as_a_pair(matches, setting.scan, steps, args_of_each, implementation, bind)
        explanations |= dict.fromkeys(turn, explanation)
        remaining = iter(results)
        for each in judged:
            last |= {state: jnp.reshape(next(remaining), state.aval.shape) for state in each.part.states}
            sequences |= {value: next(remaining) for value in each.part.outputs}
    results = [*split.unpacked.packed(list(last.values())), *(sequences[y] for y in body.ys)]
    return run.with_types(results, split.unpacked.original), [explanations[i] for i in range(len(split.parts))]


def _run_part(
    judged: JudgedPart,
    setting: Setting,
    steps: int,
    args: Sequence[Array],
    implementation: Implementation | None,
    bind: Bind,
) -> tuple[list[Array], Explanation | None]:
    body = judged.part.body
    means = judged.means
    scan = setting.scan
    reverse = scan.params["reverse"]
    if isinstance(means, Match):
        return _as_a_cell(means, scan, steps, args, implementation, bind)
    if judged.plan is not None and not setting.why_no_gain(judged.plan):
        return moved.run(judged.plan, setting, steps, args)
    if not isinstance(means, Delay | WordCell):
        return _as_a_scan(body, steps, reverse, args, bind), None

    arrays = BodyArrays(body, args, steps, bind)
    explanation = None
    if isinstance(means, Delay):
        passage = passengers.delayed(body, arrays, reverse)
    else:
        passage, explanation = passengers.on_the_drivers(means, body, arrays, reverse, implementation)
    for old, sequence in zip(body.old_states, passage.entering, strict=True):
        arrays[old] = run.with_type(sequence, old)
    arrays.compute(body.ys)
    return run.with_types([*passage.last, *map(arrays.for_each_step, body.ys)], body), explanation


def _as_a_cell(
    match: Match, scan: JaxprEqn, steps: int, args: Sequence[Array], implementation: Implementation | None, bind: Bind
) -> tuple[list[Array], Explanation]:
    explanations = []

    def all_steps(match: Match, args: Sequence[Array], derivative: Derivative | None) -> list[Array]:
        with scan.ctx.manager:  # JAX may call the derivative's rule long after this function has returned.
            results, explanation = run.run(match, steps, scan.params["reverse"], args, implementation, bind)
        explanations.append(explanation)
        return results

    if _compat.takes_symbolic_zeros():
        return derivatives.differentiable(all_steps, match, args, implementation), explanations[0]
    return all_steps(match, args, None), explanations[0]


def _as_a_pair(
    matches: Sequence[Match],
    scan: JaxprEqn,
    steps: int,
    args_of_each: Sequence[list[Array]],
    implementation: Implementation | None,
    bind: Bind,
) -> tuple[list[Array], Explanation]:
    """The results of two cells, one after the other."""
    count = len(args_of_each[0])
    explanations = []

    def together(args: list[Array]) -> list[Array]:
        with scan.ctx.manager:
            of_each = args[:count], args[count:]
            results, explanation = run.run_pair(matches, steps, scan.params["reverse"], of_each, implementation, bind)
        explanations.append(explanation)
        return results

    def in_turn(args: list[Array]) -> list[Array]:
        first, explanation = _as_a_cell(matches[0], scan, steps, args[:count], implementation, bind)
        second, _ = _as_a_cell(matches[1], scan, steps, args[count:], implementation, bind)
        explanations.append(explanation)
        return first + second

    return derivatives.of_a_pair(together, in_turn, matches, args_of_each[0] + args_of_each[1]), explanations[0]


def _as_a_scan(body: Body, steps: int, reverse: bool, args: Sequence[Array], bind: Bind) -> list[Array]:
    given: dict[Value, Array] = dict(zip(body.arguments, args, strict=True))
    xs = [x for x in body.arguments if x.is_time_varying]

    def step(carry: list[Array], now: list[Array]) -> tuple[list[Array], list[Array]]:
        results = one_step(body, given | dict(zip(body.carry + xs, carry + now, strict=True)), bind)
        return list(map(run.with_type, results, body.carry)), list(map(run.with_type, results[len(carry) :], body.ys))

    first = [run.with_type(given[x], x) for x in body.carry]
    last, ys = lax.scan(step, first, [given[x] for x in xs], length=steps, reverse=reverse)
    return [*last, *ys]
