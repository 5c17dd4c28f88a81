"""Filtering by a stable sort in float64, and rows that reach every path of the kernels."""

import numpy as np

import keysift as ks


def weights_of(row, logits, temperature=1.0):
    """Relative to the largest; NaN for a token that can never be kept."""
    with np.errstate(all="ignore"):
        row = row.astype(np.float32).astype(np.float64)
        row[~(row > (-np.inf if logits else 0))] = np.nan
        if (row == np.inf).any():
            return np.where(row == np.inf, 1.0, np.nan)
        top = np.fmax.reduce(row, initial=-np.inf)
        return np.exp((row - top) / np.float32(temperature if temperature > 0 else 1)) if logits else row / top


def kept_tokens(row, logits, top_k=0, top_p=1.0, temperature=1.0, min_p=0.0, slack=0.0, top_p_over="top_k"):
    """Best first. A positive `slack` loosens top-p and min-p by that much, and a negative one tightens them."""
    weights = weights_of(row, logits, temperature)
    order = np.flatnonzero(~np.isnan(weights))
    order = order[np.argsort(-row[order].astype(np.float32), kind="stable")]
    if temperature <= 0 or top_p <= 0:
        return order[:1]
    whole = weights[order].sum()
    if top_k > 0:
        order = order[:top_k]
    heavy = max(1, (weights[order] >= float(np.float32(min_p)) * (1 - slack)).sum())
    if top_p < 1 and len(order):
        mass = np.cumsum(weights[order])
        total = {"top_k": mass[-1], "top_k_and_min_p": mass[heavy - 1], "all": whole}[top_p_over]
        order = order[: np.searchsorted(mass, (float(np.float32(top_p)) + slack) * total) + 1]
    return order[:heavy]


def distribution(row, logits, **filters):
    kept = kept_tokens(row, logits, **filters)
    shares = np.zeros(len(row))
    shares[kept] = weights_of(row, logits, filters.get("temperature", 1.0))[kept]
    return shares / shares.sum()


def assert_filters_agree(backend, rows, logits, **filters):
    """The kept sets are the oracle's, wherever rounding cannot move a cut; returns them as a mask."""
    function = ks.filter_logits if logits else ks.filter_probs
    result = backend.numpy(function(backend.array(rows), **on_backend(backend, filters)))
    mask = result > (-np.inf if logits else 0)
    slack = 3e-7 if logits else 1e-9
    for number, row in enumerate(rows):
        own = {name: value[number] if np.ndim(value) else value for name, value in filters.items()}
        fewest, most = (kept_tokens(row, logits, **own, slack=sign * slack) for sign in (-1, 1))
        count = mask[number].sum()
        assert len(fewest) <= count <= len(most), (number, own)
        np.testing.assert_array_equal(np.flatnonzero(mask[number]), np.sort(most[:count]), f"{number} {own}")
    return mask


def on_backend(backend, arguments):
    def moved(value):
        if isinstance(value, ks.Bias | ks.Penalties):
            return type(value)(*map(moved, value))
        return backend.array(value) if np.ndim(value) else value

    return {name: moved(value) for name, value in arguments.items()}


def varied_rows(rng, vocab, logits, dtype):
    """One row of each shape that is hard in its own way."""
    normal = rng.normal(size=vocab)
    rows = [
        3 * normal,
        0.001 * normal + 5,  # Nearly flat.
        np.zeros(vocab),
        np.round(2 * normal),  # Full of ties.
        np.where(rng.random(vocab) < 0.01, 1.0, -0.0),
        np.sort(2 * normal),
        -1.5 * np.log1p(np.arange(vocab)),  # The likely tokens come first.
        np.where(rng.random(vocab) < 20 / vocab, normal, -np.inf),  # Masked.
        np.where(rng.random(vocab) < 0.3, np.nan, normal - 3),
        np.where(rng.random(vocab) < 5 / vocab, np.inf, normal),
    ]
    with np.errstate(all="ignore"):
        return (np.array(rows) if logits else np.exp(rows) / 1000).astype(dtype)


def varied_filters(rng, count, vocab, logits):
    filters = {
        "top_k": rng.choice([0, 0, 0, 1, 2, 50, 50, 1000, 1024, 1025, vocab // 2, vocab - 1, vocab], count),
        "top_p": rng.choice(np.float32([1, 1, 0.999, 0.95, 0.9, 0.51, 0.13, 1e-4]), count),
        "min_p": rng.choice(np.float32([0, 0, 0, 1e-4, 0.05, 0.7]), count),
    }
    if logits:
        filters["temperature"] = rng.choice(np.float32([1, 1, 0.7, 0.7, 0.05, 1.9, 30, 0]), count)
    return filters


def varied_batch(rng, count, vocab, logits, dtype):
    rows = varied_rows(rng, vocab, logits, dtype)
    return rows[np.resize(rng.permutation(len(rows)), count)], varied_filters(rng, count, vocab, logits)


def pack(flags):
    """Returns sets of tokens as xgrammar's int32 words."""
    padded = np.pad(flags, [(0, 0)] * (flags.ndim - 1) + [(0, -flags.shape[-1] % 32)])
    return np.packbits(padded, -1, bitorder="little").view(np.int32)


def edited(rows, allowed=None, bias=None, penalties=None):
    """Edits `[rows, vocab]` by NumPy. Sets are bool, and every array has an entry for each row."""
    x = rows.astype(np.float32)
    with np.errstate(all="ignore"):
        for row, ids, values, length in zip(x, *bias, strict=True) if bias else ():
            for token, first in zip(*np.unique(ids[: max(length, 0)], return_index=True), strict=True):
                if 0 <= token < len(row) and not np.isnan(values[first]):
                    row[token] += values[first]
        if penalties:
            counts, prompt = penalties[:2]
            repetition, frequency, presence = (np.nan_to_num(np.float32(each))[:, None] for each in penalties[2:])
            repetition = np.where(repetition > 0, repetition, np.float32(1))
            x = np.where(prompt | (counts > 0), np.where(x > 0, x / repetition, x * repetition), x)
            x = np.where(counts > 0, x - frequency * counts.astype(np.float32) - presence, x)
    return x if allowed is None else np.where(allowed, x, np.float32(-np.inf))


def varied_edits(rng, rows, biases=12, count_dtype=np.int32):
    """Returns edits that strike the likely tokens, with repeated and invalid ids and parameters that are off."""
    count, vocab = rows.shape
    best = np.argsort(-rows.astype(np.float32), 1)[:, : 3 * biases]
    ids = np.take_along_axis(best, rng.integers(best.shape[1], size=(count, biases)), 1)
    ids = np.where(rng.random(ids.shape) < 0.3, rng.integers(-2, vocab + 2, ids.shape), ids)
    values = np.where(rng.random(ids.shape) < 0.1, np.nan, 3 * rng.normal(size=ids.shape)).astype(np.float32)
    counts, prompt = rng.integers(1, 4, rows.shape) * (rng.random(rows.shape) < 0.02), rng.random(rows.shape) < 0.02
    np.put_along_axis(counts, best[:, ::3], 2, 1)
    np.put_along_axis(prompt, best[:, ::2], True, 1)
    choices = [1, 1.3, 0.8, np.nan, -1], [0, 0.4, -0.2, np.nan], [0, 0.5, np.nan]
    return {
        "allowed": rng.random(rows.shape) < rng.choice([1, 1, 0.5, 0.01], (count, 1)),
        "bias": ks.Bias(ids, values, rng.integers(-1, 2 * biases, count)),
        "penalties": ks.Penalties(
            counts.astype(count_dtype), prompt, *[rng.choice(np.float32(c), count) for c in choices]
        ),
    }


def packed(edits):
    prompt = pack(edits["penalties"].prompt)
    return edits | {"allowed": pack(edits["allowed"]), "penalties": edits["penalties"]._replace(prompt=prompt)}
