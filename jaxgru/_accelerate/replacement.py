"""What stands in a scan's place: its cell, parts or plan, run in chunks of time, with a rule for derivatives."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import cast

from jax import Array
from jax.extend.core import JaxprEqn

from jaxgru import _compat, _dispatch
from jaxgru._accelerate import cpu_gain, derivatives, memory, pairs, run
from jaxgru._accelerate.arrays import Bind
from jaxgru._accelerate.chunks import in_chunks
from jaxgru._accelerate.match import Match
from jaxgru._accelerate.memory import Chunks, Derivative, Footprint
from jaxgru._accelerate.moved import run as moved
from jaxgru._accelerate.moved.costs import Setting
from jaxgru._accelerate.moved.plan import Plan
from jaxgru._accelerate.run_parts import run_parts
from jaxgru._accelerate.verdict import SplitScan, Verdict
from jaxgru._cell.problem import Implementation
from jaxgru._devices import Device
from jaxgru._dispatch import Explanation

# For the scan or for each of its parts, how it ran, unless that was as a plain scan. Or else, why nothing changed.
Outcome = list[Explanation | None] | str
_RunSteps = Callable[[int, Sequence[Array]], tuple[list[Array], list[Explanation | None]]]


def replace_scan(
    verdict: Verdict,
    scan: JaxprEqn,
    args: Sequence[Array],
    implementation: Implementation | None,
    device: Device,
    bind: Bind,
) -> tuple[list[Array], Outcome]:
    """The scan's results. `bind` evaluates the equations that leave the loop."""
    replacement = _Replacement(scan, implementation, device, bind)
    if not replacement.is_named and not _compat.takes_symbolic_zeros():
        return _compat.bind(scan, args), "this jax cannot give it a derivative inside `shard_map`"
    if verdict.split is not None:
        results = replacement.of_parts(verdict.split, args)
    elif verdict.plan is not None:
        results = replacement.of_plan(verdict.plan, args)
    else:
        assert verdict.match is not None
        results = replacement.of_cell(verdict.match, args)
    return results, replacement.outcomes[0]


class _Replacement:
    """`outcomes` has an entry for each time that the scan's steps have been traced."""

    def __init__(self, scan: JaxprEqn, implementation: Implementation | None, device: Device, bind: Bind) -> None:
        requested = _dispatch.resolve_implementation(implementation)
        self.is_named = requested is not None
        self.outcomes: list[Outcome] = []
        self._scan = scan
        self._implementation = implementation
        self._bind = bind
        self._examples = _compat.examples_under_vmap()
        self._setting = Setting(scan, device, requested, self._examples)

    def of_cell(self, match: Match, args: Sequence[Array]) -> list[Array]:
        def run_match(match: Match, args: Sequence[Array], derivative: Derivative | None) -> list[Array]:
            def run_steps(steps: int, args: Sequence[Array]) -> tuple[list[Array], list[Explanation | None]]:
                reverse = self._scan.params["reverse"]
                results, explanation = run.run(match, steps, reverse, args, self._implementation, self._bind)
                return results, [explanation]

            return self._within_memory(run_steps, memory.footprint_of_cell(match), args, derivative)

        if _compat.takes_symbolic_zeros():
            return derivatives.differentiable(run_match, match, args, self._implementation)
        return run_match(match, args, None)

    def of_parts(self, split: SplitScan, args: Sequence[Array]) -> list[Array]:
        def run_split(args: Sequence[Array], derivative: Derivative | None) -> list[Array]:
            setting = self._setting_under(derivative)
            plans = [part.plan for part in split.parts if part.plan and not setting.why_no_gain(part.plan)]
            footprint = memory.footprint_of_parts(split, plans, training=derivative is not None)
            turns = self._turns(split, footprint, args, derivative)

            def run_steps(steps: int, args: Sequence[Array]) -> tuple[list[Array], list[Explanation | None]]:
                return run_parts(split, turns, setting, steps, args, self._implementation, self._bind)

            return self._within_memory(run_steps, footprint, args, derivative)

        if _compat.takes_symbolic_zeros():
            return derivatives.knowing_the_derivative(run_split, split, args, self._implementation)
        return run_split(args, None)

    def of_plan(self, plan: Plan, args: Sequence[Array]) -> list[Array]:
        def run_steps(steps: int, args: Sequence[Array]) -> tuple[list[Array], list[Explanation | None]]:
            results, explanation = moved.run(plan, self._setting, steps, args)
            return results, [explanation]

        def run_plan(args: Sequence[Array], derivative: Derivative | None) -> list[Array]:
            if reason := self._setting_under(derivative).why_no_gain(plan):
                return self._as_written(args, reason)
            footprint = memory.footprint_of_plan(plan, training=derivative is not None)
            chunks = self._chunks_for(footprint, args, derivative)
            if reason := self._setting.why_no_gain_in(chunks):
                return self._as_written(args, reason)
            return self._in_chunks(run_steps, footprint, args, chunks)

        return derivatives.of_a_kept_loop(run_plan, plan.body, args)

    def _turns(
        self, split: SplitScan, footprint: Footprint, args: Sequence[Array], derivative: Derivative | None
    ) -> pairs.Turns:
        """Parts share launches only if all the steps then still fit the memory at once."""
        turns = pairs.in_pairs(split, self._setting)
        paired = [split.parts[position].means for turn in turns if len(turn) > 1 for position in turn]
        if paired:
            chunks = self._chunks_for(memory.with_pairs(footprint, cast(list[Match], paired)), args, derivative)
            if chunks is None or chunks.steps < self._scan.params["length"]:
                return pairs.one_by_one(split)
        return turns

    def _setting_under(self, derivative: Derivative | None) -> Setting:
        return dataclasses.replace(self._setting, is_forward=derivative is not None and derivative.is_forward)

    def _within_memory(
        self, run_steps: _RunSteps, footprint: Footprint, args: Sequence[Array], derivative: Derivative | None
    ) -> list[Array]:
        chunks = self._chunks_for(footprint, args, derivative)
        if chunks is None and not self.is_named:
            return self._as_written(args, "a copy of its weights would take too much memory")
        is_by_default_on_a_cpu = self._setting.device.platform == "cpu" and not self.is_named
        if is_by_default_on_a_cpu and (reason := cpu_gain.why_no_gain_under(derivative, chunks)):
            return self._as_written(args, reason)
        return self._in_chunks(run_steps, footprint, args, chunks)

    def _chunks_for(self, footprint: Footprint, args: Sequence[Array], derivative: Derivative | None) -> Chunks | None:
        with self._scan.ctx.manager:  # JAX may call a derivative's rule long after `replace_scan` has returned.
            return memory.chunks_for(footprint, self._scan, self._examples, args, derivative)

    def _as_written(self, args: Sequence[Array], reason: str) -> list[Array]:
        self.outcomes.append(reason)
        return _compat.bind(self._scan, args)

    def _in_chunks(
        self, run_steps: _RunSteps, footprint: Footprint, args: Sequence[Array], chunks: Chunks | None
    ) -> list[Array]:
        all_steps = self._scan.params["length"]

        def one_chunk(steps: int, args: Sequence[Array]) -> list[Array]:
            results, explanations = run_steps(steps, args)
            note = "" if steps == all_steps else f", in chunks of {steps} steps"
            self.outcomes.append([each and each._replace(reason=each.reason + note) for each in explanations])
            return results

        chunks = chunks or Chunks(all_steps, recomputed=footprint.body.checkpointed)
        with self._scan.ctx.manager:
            return in_chunks(one_chunk, self._scan, args, chunks)
