"""Keys for the hashing benchmarks. Each is made from a small number, which tells what the answer must be."""

import torch

SIZES = {"1e6": 10**6, "1e7": 10**7, "1e8": 10**8}


def scramble(numbers, dtype=torch.int64):
    """Returns keys that look random, and differ exactly where the numbers do. No int32 key is negative."""
    mask, shift = (-1, 32) if dtype == torch.int64 else (2**31 - 1, 16)
    for multiplier in 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D:
        numbers = (numbers * multiplier) & mask
        numbers = numbers ^ ((numbers >> shift) & 0xFFFFFFFF)
    return numbers.to(dtype)


def distinct_numbers(n, device="cuda"):
    return torch.arange(n, device=device)


def nearly_distinct_numbers(n, device="cuda"):
    """One repeat in a hundred, which already moves nearly every id away from its key's position."""
    numbers = distinct_numbers(n, device)
    return numbers - (numbers % 100 == 99).long()


def zipf_numbers(n, device="cuda", exponent=1.1):
    """`n` draws from 0 to `n - 1`, with a chance that falls as a power of the number."""
    uniform = torch.rand(n, dtype=torch.float64, device=device)
    return ((1 - uniform * (1 - n ** (1 - exponent))) ** (1 / (1 - exponent))).long().clamp(1, n) - 1


def numbers_below(bound):
    return lambda n, device="cuda": torch.randint(min(bound, n), (n,), device=device)


def entries(n, device="cuda", key_dtype=torch.int64, value_dtype=torch.int32):
    return scramble(distinct_numbers(n, device), key_dtype), torch.arange(n, dtype=value_dtype, device=device)


def queries_and_answers(n, device="cuda", key_dtype=torch.int64, value_dtype=torch.int32):
    """Half of the queries are among `entries(n)`."""
    numbers = torch.randint(2 * n, (n,), device=device)
    return scramble(numbers, key_dtype), torch.where(numbers < n, numbers, -1).to(value_dtype)


def first_positions(numbers):
    """Where each number first appears. The numbers lie below their count."""
    positions = torch.arange(len(numbers), device=numbers.device)
    return torch.full_like(positions, len(numbers)).scatter_reduce(0, numbers, positions, "amin")[numbers]


def ids_by_first_appearance(numbers):
    first = first_positions(numbers)
    return ((first == torch.arange(len(numbers), device=numbers.device)).cumsum(0) - 1)[first]
