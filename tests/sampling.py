"""Which cases of the tests run by default. The others get the mark `slow`.

Nearly all of a test's time goes to compiling, once for each of its cases. So by default a test runs on one case, and
the tests take turns with the values that they share, such as the cells and the implementations.
"""

import collections

# These compile little, and each of their cases is a feature of its own.
WHOLE_FILES = {"test_convert", "test_devices", "test_dispatch", "test_errors", "test_promises"}


def values_of(case):
    return [
        (name, value if isinstance(value, str | int | None) else id(value))
        for name, value in case.callspec.params.items()
    ]


def is_sampled(item):
    marked = item.get_closest_marker("gpu") or item.get_closest_marker("slow")
    return hasattr(item, "callspec") and not marked and item.path.stem not in WHOLE_FILES


def mark_the_rest_slow(items):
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
