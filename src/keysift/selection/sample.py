"""The public function that draws neighbours."""

from __future__ import annotations

from typing import Any

from keysift.backends import as_count, as_dtype, as_flag, backend_of, is_literal
from keysift.backends.seeds import take_offset, take_seed
from keysift.core.dtypes import FLOAT64
from keysift.core.typing import A, Integers, Like
from keysift.selection.arguments import take_rows
from keysift.selection.ops import ROW_SAMPLE, SampleOptions, last_position


def segment_sample(
    row_ptr: Like[A], k: int, *, rows: Like[Any] | None = None, weights: Like[Any] | None = None,
    replace: bool = False, seed: Integers | None = None, offset: Integers = 0, generator: Any = None,
    index_dtype: Any = None, check: bool | None = None,
) -> A:  # fmt: skip
    """Draw `k` positions from each row `row_ptr[r]:row_ptr[r + 1]`, or from each of `rows`, as `[rows, k]`.

    Draws are uniform, or in proportion to `weights`, which has one float for each position. Without `replace` a row's
    positions are distinct and ascending, and a row with fewer than `k` that have weight gives them all and then -1.
    With it they are `k` independent draws. Row -1 is all -1.

    The same `seed` and `offset` give the same draws on every device. Each may be an array with one for each result
    row. Without a seed, the draws come from `generator` or the library's default one. The call waits for the GPU only
    with `check=True`, or to copy an argument there.

    >>> ks.segment_sample([0, 2, 6], 3, weights=[1.0, 1.0, 5.0, 0.0, 2.0, 3.0], seed=7).tolist()
    [[0, 1, -1], [2, 4, 5]]
    """
    backend = backend_of(row_ptr, "row_ptr")
    index_dtype = backend.index_dtype if index_dtype is None else as_dtype(index_dtype, "index_dtype")
    options = SampleOptions(as_count(k, "k"), as_flag(replace, "replace"), index_dtype)
    if weights is None:
        masses, name, edges = None, "the end of index_dtype", last_position(options.index_dtype)
    else:
        masses = backend.detach(backend.asarray(weights, "weights", FLOAT64 if is_literal(weights) else None))
        name, edges = "len(weights)", masses.shape[0] if masses.ndim else 0
    bounds, wanted = take_rows(backend, row_ptr, rows, check, name, edges)
    count = wanted.shape if wanted is not None else tuple(length - 1 for length in bounds.shape)
    offsets, offset = take_offset(backend, offset)
    seeds, seed = take_seed(backend, seed, generator, tuple(count))
    positions: A = backend.run(ROW_SAMPLE, (bounds, wanted, masses, seeds, offsets), options, (seed, offset))[0]
    return positions
