"""The kernels compile, and their arithmetic is what it claims to be."""

import numpy as np

from keysift.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, INT64
from keysift.core.operation import Spec
from keysift.cpu import jit
from keysift.cpu.math import natural_log, power_of_two
from keysift.cpu.philox import philox
from keysift.cuda.plan import Plan
from keysift.sampling.ops import SAMPLE, STAGE
from keysift.sampling.options import (
    FILTER,
    FILTERED_LOGPROBS,
    NO_FILTER,
    ONLY_TOP_P,
    RAW_LOGPROBS,
    TOKENS,
    Inputs,
    Options,
)


def test_kernels_compile_and_draws_need_no_workspace(offline_gpu):
    for options, dtype, vocab in [
        (Options("probs", TOKENS, INT64, filters=ONLY_TOP_P), FLOAT32, 128_256),
        (Options("probs", FILTER, INT64), FLOAT16, 128_256),
        (Options("logits", RAW_LOGPROBS, INT64), BFLOAT16, 128_256),
        (Options("logits", FILTERED_LOGPROBS, INT64, filters=NO_FILTER), FLOAT32, 4),
    ]:
        assert Plan(offline_gpu, SAMPLE, options, Spec((4, vocab), dtype), *[None] * 6).workspace == 0
    for name in "logits", "probs":
        unfiltered = Options(name, FILTER, INT64, filters=NO_FILTER)
        assert Plan(offline_gpu, SAMPLE, unfiltered, Spec((4, 2**23), FLOAT32), *[None] * 6).workspace <= 4 * 2**14
    of_stage = "score_rows", "score_short_rows", "judge_drafts", "judge_short_drafts", "follow_chains"
    offline_gpu.assert_compiled_all("sampling", ("sample_short_rows", *of_stage))


def test_the_stage_compiles_and_its_workspace_follows_the_rows(offline_gpu):
    for n in 4, 1000:
        shapes = {"allowed": (2,), "bias_ids": (n, 9), "counts": (n, 500), "prompt": (n, 16), "drafts": (n, 2)}
        edits = {name: Spec(shape, INT32) for name, shape in shapes.items()} | {"bias_values": Spec((n, 9), FLOAT32)}
        verify = Inputs(Spec((n, 3, 500), BFLOAT16), draft_values=Spec((n, 2, 500), FLOAT32), **edits)
        options = Options("logits", TOKENS, INT64, filters=NO_FILTER)
        assert Plan(offline_gpu, STAGE, options, *verify).workspace <= 128 * n
        scored = options._replace(job=RAW_LOGPROBS, top_count=5)
        assert Plan(offline_gpu, STAGE, scored, *Inputs(Spec((n, 500), BFLOAT16))).workspace <= 128 * n
    plain = "sample_rows", "sample_by_estimates", "sample_tiny_rows", "divide_tiles", "normalize_tiles"
    offline_gpu.assert_compiled_all("sampling", plain)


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
