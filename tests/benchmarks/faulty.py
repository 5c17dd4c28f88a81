"""A benchmark family whose peers fail in every way."""

import os

from benchmarks.harness import OURS, Case, Result, need


def wrong():
    raise AssertionError("wrong values")


def cases():
    def with_faulty_peers():
        result = Result({OURS: 2.0}).beside("absent", need, "a_module_that_is_not_installed").beside("wrong", wrong)
        return result.beside_best("moody", {"fatal": lambda: os._exit(1), "slow": lambda: 9.0, "fast": lambda: 3.0})

    yield Case("broken", wrong, "cpu")
    yield Case("faulty peers", with_faulty_peers, "cpu")
