"""The kernels compile, and their arithmetic is what it claims to be."""

import numpy as np

from keysift.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT64
from keysift.core.operation import Spec
from keysift.cpu import jit
from keysift.cpu.math import natural_log, power_of_two
from keysift.cpu.philox import philox
from keysift.cuda.plan import Plan
from keysift.sampling.ops import FILTER, FILTERED_LOGPROBS, RAW_LOGPROBS, SAMPLE, TOKENS, Options


def test_kernels_compile_and_need_no_workspace(offline_gpu):
    for name, job, dtype in [
        ("probs", TOKENS, FLOAT32),
        ("probs", FILTER, FLOAT16),
        ("logits", RAW_LOGPROBS, BFLOAT16),
        ("logits", FILTERED_LOGPROBS, FLOAT32),
        ("logits", FILTER, FLOAT32),
    ]:
        plan = Plan(offline_gpu, SAMPLE, Options(name, job, INT64), Spec((4, 128_256), dtype), *[None] * 6)
        assert plan.workspace == 0
    offline_gpu.assert_compiled_all("sampling")


def test_philox_gives_the_published_answers():
    """The known-answer vectors of Random123."""
    draw = jit.numba.njit(lambda *arguments: philox(*arguments))
    assert draw(0, 0, 0, 0) % 2**64 == 0xE169C58D_6627E8D5
    assert draw(-1, -1, 2**32 - 1, 2**32 - 1) % 2**64 == 0x41C83B0E_408F276D
    assert draw(0x299F31D0_A4093822, 0x85A308D3_243F6A88 - 2**64, 0x13198A2E, 0x03707344) % 2**64 == 0x94FDCCEB_D16CFE09


def test_exp_and_log_are_accurate(rng):
    exp2, log = jit.numba.njit(lambda t: power_of_two(t)), jit.numba.njit(lambda x: natural_log(x))
    exponents = -64 * rng.random(5000, np.float32)
    np.testing.assert_allclose([exp2(t) for t in exponents], np.exp2(exponents.astype(np.float64)), rtol=2e-7)
    numbers = np.exp(rng.uniform(-104, 20, 5000))
    np.testing.assert_allclose([log(x) for x in numbers], np.log(numbers), rtol=0, atol=1e-12)
    assert (exp2(np.float32(0)), log(1.0)) == (1, 0)
