"""Many devices. Rows are independent, so each device runs its own with a copy of the weights."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.interpreters import mlir
from jax.sharding import NamedSharding


def vary_together(tree: Any) -> Any:
    """Inside `jax.shard_map`, makes every array vary over the same mesh axes. The transposes sum their gradients."""

    def varying(x: Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(tree)))
    return jax.tree.map(
        lambda x: lax.pcast(x, tuple(axes - varying(x)), to="varying") if axes - varying(x) else x, tree
    )


def over_explicit_axes(run: Callable[..., Any], args: tuple[Any, ...], specs: Callable[[], tuple[Any, Any]]) -> Any:
    """`run(*args)`, on each device's own rows if the mesh has explicit axes. `specs()` gives those in and out."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(args))]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return run(*args)
    in_specs, out_specs = specs()
    with jax.sharding.use_abstract_mesh(mesh):
        args = jax.tree.map(lambda spec, part: jax.reshard(part, spec), in_specs, args)
        return jax.shard_map(run, in_specs=in_specs, out_specs=out_specs, axis_names=set(mesh.explicit_axes))(*args)


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA will split the operation that is being lowered over several devices."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return any(size > 1 for axis, size in context.mesh.shape.items() if axis not in context.manual_axes)
    return context.num_devices > 1


def partitioned(
    run: Callable[..., list[Array]], ctx: mlir.LoweringRuleContext, axes: tuple[bool, ...], weight_count: int
) -> Callable[..., list[Array]]:
    """Tells XLA that a kernel may be split along its rows and its vmapped `axes`. Otherwise it gathers them."""
    if not is_partitioned(ctx):
        return run
    count, shapes = len(axes), [aval.shape for aval in (*ctx.avals_in, *ctx.avals_out)]

    def factors(index: int) -> tuple[str, ...]:
        whole = [f"whole{index}_{axis}" for axis in range(len(shapes[index]))]
        if index < weight_count:
            own = [f"mapped{axis}" for axis in range(count) if axes[axis]]
            return (*own, *whole[len(own) :])
        return (*(f"mapped{axis}" for axis in range(count)), *whole[count:-2], "rows", whole[-1])

    names, inputs = [factors(index) for index in range(len(shapes))], len(ctx.avals_in)

    def partition(mesh: Any, operands: Any, _: Any) -> Any:
        split: dict[str, Any] = {}
        for operand, its_names in zip(operands[weight_count:], names[weight_count:], strict=False):
            chosen = dict(zip(its_names, operand.sharding.spec, strict=False))
            split = split or {name: axis for name, axis in chosen.items() if axis and not name.startswith("whole")}
        shardings = [NamedSharding(mesh, jax.P(*map(split.get, its_names))) for its_names in names]
        return mesh, run, shardings[inputs:], tuple(shardings[:inputs])

    whole = tuple(name for its_names in names for name in its_names if name.startswith("whole"))
    rule = SdyShardingRule(
        tuple(ArrayMapping(*n) for n in names[:inputs]),
        tuple(ArrayMapping(*n) for n in names[inputs:]),
        need_replication_factors=whole,
    )
    wrapped = custom_partitioning(lambda *operands: run(*operands))
    wrapped.def_partition(partition, sharding_rule=rule)
    return wrapped
