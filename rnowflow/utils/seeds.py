"""Derives every seed from the run's seed and a key, so that no generator's state has to be kept or restored."""

from hashlib import blake2b


def derive_seed(seed: int, *key: int | str) -> int:
    """Return a 63-bit seed that depends only on the arguments."""
    return int.from_bytes(blake2b(repr((seed, *key)).encode(), digest_size=8).digest()) >> 1
