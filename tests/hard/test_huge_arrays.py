"""Each family on more than 2^31 elements."""

import pytest

import keysift as ks
from tests.selection.test_functions import test_row_longer_than_2_to_the_31  # noqa: F401

pytestmark = pytest.mark.hard
ROWS, WIDTH = 2**21 + 99, 1024


def marked_rows(torch):
    """Rows of bytes that spell their own number."""
    return torch.arange(ROWS, dtype=torch.int32)[:, None].repeat(1, WIDTH // 4).view(torch.uint8)


def test_merge(torch):
    half = 2**30 + 3
    a, b = (torch.full((half,), value, dtype=torch.int8) for value in (2, 1))
    keys, index = ks.merge(a, b, check=True)
    assert len(keys) == 2**31 + 6 and torch.equal(keys[:half], b) and torch.equal(keys[half:], a)
    assert index[[0, half - 1, half, -1]].tolist() == [half, 2 * half - 1, 0, half - 1]
    del index
    assert torch.equal(ks.merge_by_key(a, a, b, b)[1], keys)
    with pytest.raises(ValueError, match="int32 cannot number"):
        ks.merge(a, b, index_dtype=torch.int32)


def test_a_map_that_takes_and_answers_so_many_keys(torch):
    keys = torch.arange(2**15, dtype=torch.int16).repeat(2**16 + 1)
    values = torch.ones(len(keys), dtype=torch.int8)
    keys[-1], values[-9:] = -5, 7
    table = ks.HashMap()
    table.insert(keys, values)
    assert len(table) == 2**15 + 1
    found = table.get(keys)
    assert found[-11:].tolist() == [1, 1] + [7] * 9 and found[2**15 - 10 : 2**15].tolist() == [1] + [7] * 8 + [1]


def test_a_map_that_holds_so_many_values(torch):
    keys, values, table = torch.randperm(ROWS), marked_rows(torch), ks.HashMap()
    table.insert(keys, values)
    assert torch.equal(table.get(keys), values)


def test_a_queue_that_holds_so_many_values(torch):
    keys, values, queue = torch.arange(ROWS).flip(0), marked_rows(torch), ks.PriorityQueue()
    queue.push(keys, values)
    popped = queue.pop(ROWS)
    assert torch.equal(popped.keys, keys.flip(0)) and torch.equal(popped.values, values.flip(0))


def test_sampling(torch):
    rows, vocab = 2**31 // 128_256 + 9, 128_256
    logits, best = torch.zeros(rows, vocab, dtype=torch.bfloat16), torch.randint(vocab, (rows,))
    logits[torch.arange(rows), best] = 30
    assert torch.equal(ks.sample_logits(logits, 50, 0.9, seed=0), best)
    assert torch.equal(ks.filter_logits(logits, 1).argmax(1), best)
