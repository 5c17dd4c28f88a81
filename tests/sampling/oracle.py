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


def kept_tokens(row, logits, top_k=0, top_p=1.0, temperature=1.0, min_p=0.0, slack=0.0):
    """Best first. A positive `slack` loosens top-p and min-p by that much, and a negative one tightens them."""
    weights = weights_of(row, logits, temperature)
    order = np.flatnonzero(~np.isnan(weights))
    order = order[np.argsort(-row[order].astype(np.float32), kind="stable")]
    if temperature <= 0 or top_p <= 0:
        return order[:1]
    if top_k > 0:
        order = order[:top_k]
    if top_p < 1 and len(order):
        mass = np.cumsum(weights[order])
        order = order[: np.searchsorted(mass, (float(np.float32(top_p)) + slack) * mass[-1]) + 1]
    if min_p > 0:
        order = order[: max(1, (weights[order] >= float(np.float32(min_p)) * (1 - slack)).sum())]
    return order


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
    return {name: backend.array(value) if np.ndim(value) else value for name, value in arguments.items()}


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
