"""The two operations behind the sampling calls, and the shapes that they accept. `options.py` names their arguments.

`SAMPLE` is `STAGE` with only the first few inputs, outputs and scalars, which makes a plain eager call cheaper.
"""

from __future__ import annotations

import math

from keysift.core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32
from keysift.core.operation import Folded, Operation, Spec
from keysift.sampling.layout import INDEX_BITS
from keysift.sampling.options import FILTER, MATRICES, TABLES, TOKENS, Inputs, Options, Outputs, Scalars, entry_shape
from keysift.sampling.parameters import broadcasts

MAX_VOCAB = 1 << INDEX_BITS
LABELS = {
    "bias_ids": "bias.ids", "bias_values": "bias.values", "bias_lengths": "bias.lengths",
    **{name: f"penalties.{name}" for name in ("counts", "prompt", "repetition", "frequency", "presence")},
}  # fmt: skip
"""Messages call these inputs what the caller does."""


def _results(options: Options, *specs: Spec | None) -> list[Spec | None]:
    inputs = Inputs(*specs)
    _check_values(inputs.values, options.name)
    rows, vocab = tuple(inputs.values.shape[:-1]), inputs.values.shape[-1]
    batch = rows if inputs.drafts is None else _check_drafts(options, inputs)
    for name in ("slots", "offset", *(TABLES if inputs.slots is None else ())):
        _check_entries(inputs, name, batch, f"row of {options.name}" if inputs.drafts is None else "request")
    if len(specs) > 7:
        _check_stage(inputs, rows, vocab)
    if inputs.drafts is not None:
        tokens = Spec((*batch, inputs.drafts.shape[1] + 1), options.index_dtype)
        return list(Outputs(tokens, lengths=Spec(batch, options.index_dtype)))
    tokens, floats = Spec(batch, options.index_dtype), Spec(batch, FLOAT32)
    if options.job == FILTER:
        outputs = Outputs(None, Spec(inputs.values.shape, FLOAT32))
    elif options.top_count is None:
        outputs = Outputs(tokens, None if options.job == TOKENS else floats)
    else:
        top = (*batch, options.top_count)
        outputs = Outputs(tokens, floats, tokens, Spec(top, options.index_dtype), Spec(top, FLOAT32))
    return list(outputs if len(specs) > 7 else outputs[:2])


def _check_values(values: Spec, name: str) -> None:
    if values.dtype not in (FLOAT32, FLOAT16, BFLOAT16):
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {values.dtype}")
    if not values.shape:
        raise ValueError(f"{name} must have the shape [..., vocab], got a single number")
    if (vocab := values.shape[-1]) > MAX_VOCAB:
        raise ValueError(f"{name} has {vocab} tokens along its last axis, but at most {MAX_VOCAB} are supported")


def _check_entries(inputs: Inputs, name: str, batch: tuple[int, ...], owner: str) -> None:
    """An input has one entry for all, or one for each owner. Partial broadcasts have been spread already."""
    if getattr(inputs, name) is None or not (shape := entry_shape(inputs, name)) or shape == batch:
        return
    if name == "seed" or not broadcasts(shape, batch) or math.prod(shape) != 1:
        form = f"have the leading shape {batch}" if name in MATRICES else f"be a scalar or have the shape {batch}"
        raise ValueError(
            f"{LABELS.get(name, name)} must {form}, one for each {owner}"
            f"{'' if name == 'seed' else ', where any length may be 1'}; got the shape {getattr(inputs, name).shape}"
        )


def _check_drafts(options: Options, inputs: Inputs) -> tuple[int, ...]:
    """Returns the shape of the requests."""
    shape = tuple(inputs.values.shape)
    if len(inputs.drafts.shape) != 2:
        raise ValueError(f"drafts must have the shape [b, n], got {inputs.drafts.shape}")
    b, n = inputs.drafts.shape
    if inputs.row_ptr is None and shape[:-1] != (b, n + 1):
        raise ValueError(
            f"logits must have the shape ({b}, {n + 1}, vocab), one row more than drafts ({b}, {n}) for each request, "
            f"or be [rows, vocab] with a row_ptr; got the shape {shape}"
        )
    if inputs.row_ptr is not None and (len(shape) != 2 or tuple(inputs.row_ptr.shape) != (b + 1,)):
        raise ValueError(
            f"for {b} requests, row_ptr must have the shape ({b + 1},) and logits the shape [rows, vocab]; "
            f"got {inputs.row_ptr.shape} and {shape}"
        )
    if inputs.draft_values is not None:
        _check_values(inputs.draft_values, name := f"draft_{options.draft_name}")
        if tuple(inputs.draft_values.shape) != (b, n, shape[-1]):
            raise ValueError(f"{name} must have the shape {(b, n, shape[-1])}, got {inputs.draft_values.shape}")
    return (b,)


def _check_stage(inputs: Inputs, rows: tuple[int, ...], vocab: int) -> None:
    for name in MATRICES:
        if (spec := getattr(inputs, name)) is not None and not spec.shape:
            raise ValueError(f"{LABELS.get(name, name)} must have at least one axis, got a single number")
    if inputs.slots is not None:
        lengths = [shape[0] for shape in [entry_shape(inputs, name) for name in TABLES] if shape and shape[0] != 1]
        for name in TABLES:
            _check_entries(inputs, name, (lengths[0] if lengths else 1,), "slot")
    for name in ("allowed", "prompt"):
        if (spec := getattr(inputs, name)) is not None and spec.dtype is not BOOL and spec.shape[-1] == vocab > 1:
            raise ValueError(
                f"{LABELS.get(name, name)} has an {spec.dtype} word for each of {vocab} tokens; make it bool, "
                f"or pack it into {(vocab + 31) // 32} words of 32 bits"
            )
    if inputs.allowed_rows is not None and (inputs.allowed is None or len(inputs.allowed.shape) != 2):
        raise ValueError(
            f"allowed_rows needs `allowed` to hold one set in each row, got {inputs.allowed and inputs.allowed.shape}"
        )
    _check_entries(inputs, "allowed" if inputs.allowed_rows is None else "allowed_rows", rows, "row of logits")
    if inputs.bias_ids is not None and inputs.bias_ids.shape[-1] != inputs.bias_values.shape[-1]:
        raise ValueError(
            f"bias.ids and bias.values must be equally long, got {inputs.bias_ids.shape} and {inputs.bias_values.shape}"
        )
    if inputs.counts is not None and inputs.counts.shape[-1] != vocab:
        raise ValueError(f"penalties.counts must have a count for each of {vocab} tokens, got {inputs.counts.shape}")


def _fold(options: Options, *specs: Spec | None) -> Folded | None:
    """Tables and chains belong to one element. With one seed, a row's stream is its number within its element."""
    inputs = Inputs(*specs)
    if inputs.slots or inputs.allowed_rows or inputs.drafts:
        return None
    batch = tuple(inputs.values.shape[:-1])
    period = options.period or (1 if inputs.seed and inputs.seed.shape else math.prod(batch))
    shapes = [
        spec and ((*batch, spec.shape[-1]) if name in ("values", *MATRICES) else batch)
        for name, spec in zip(Inputs._fields, specs, strict=False)
    ]
    shareable = [at for at, name in enumerate(Inputs._fields) if at and not entry_shape(inputs, name)]
    return Folded(options._replace(period=period), shapes, shareable)


_LAUNCHERS = {"cpu": "keysift.sampling.cpu.launch:sample", "cuda": "keysift.sampling.cuda.planner:plan_sample"}
SAMPLE = Operation("sample", _results, scalars=10, fold=_fold, **_LAUNCHERS)
STAGE = Operation("sample_stage", _results, scalars=len(Scalars._fields), fold=_fold, **_LAUNCHERS)
