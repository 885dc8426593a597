"""Which cases of the tests run by default. The others get the mark `slow`.

Nearly all of a test's time goes to compiling, once for each of its cases. So by default a test runs on one case, and
the tests take turns with the values that they share, such as the cells and the implementations.
"""

import collections

# These compile little, and each of their cases is a feature of its own.
WHOLE_FILES = {"test_convert", "test_devices", "test_dispatch", "test_errors", "test_mistakes", "test_promises"}

# Each of these examines one feature from many sides, and compiles much. Only every fourth of its tests runs by default.
THINNED_FILES = {
    "test_accelerate_derivatives",
    "test_accelerate_kernels",
    "test_accelerate_libraries",
    "test_accelerate_memory",
    "test_accelerate_moved",
    "test_accelerate_messages",
    "test_accelerate_networks",
    "test_accelerate_norms",
    "test_accelerate_pairs",
    "test_accelerate_random",
    "test_accelerate_split_edges",
    "test_accelerate_stages",
    "test_activations",
    "test_cell_transforms",
    "test_compilation_cache",
    "test_docs",
    "test_emulated",
    "test_float16_matmuls",
    "test_jax_modes",
    "test_layouts",
    "test_machine_code",
    "test_new_cell",
    "test_overlap",
    "test_self_check",
    "test_sharding",
    "test_skip_padding",
    "test_tf32_matmuls",
    "test_variants",
    "test_vmap",
}
THINNING = 4


def values_of(case):
    return [
        (name, value if isinstance(value, str | int | None) else id(value))
        for name, value in case.callspec.params.items()
    ]


def is_marked(item):
    return item.get_closest_marker("gpu") or item.get_closest_marker("slow")


def is_sampled(item):
    return hasattr(item, "callspec") and not is_marked(item) and item.path.stem not in WHOLE_FILES


def thin_out(items):
    positions = collections.defaultdict(dict)  # For each file, the position of each of its tests.
    for item in items:
        if item.path.stem in THINNED_FILES and not is_marked(item):
            in_its_file = positions[item.path]
            if in_its_file.setdefault(item.originalname, len(in_its_file)) % THINNING:
                item.add_marker("slow")


def keep_one_file_in_the_emulator(items):
    """The emulator compiles each of a kernel's operations by itself, so its tests are the slowest."""
    for item in items:
        if item.get_closest_marker("emulated") and item.path.stem != "test_emulated":
            item.add_marker("slow")


def mark_the_rest_slow(items):
    keep_one_file_in_the_emulator(items)
    thin_out(items)
    tests = collections.defaultdict(list)
    for item in filter(is_sampled, items):
        tests[item.path, item.originalname].append(item)
    uses = collections.Counter()
    for cases in tests.values():
        chosen = min(cases, key=lambda case: sum(uses[value] for value in values_of(case)))
        uses.update(values_of(chosen))
        for case in cases:
            if case is not chosen:
                case.add_marker("slow")
