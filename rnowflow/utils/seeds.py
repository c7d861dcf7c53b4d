"""All randomness derives from the run's seed and a key, so no generator's state outlives its use."""

from hashlib import blake2b


def derive_seed(seed: int, *key: int | str) -> int:
    """A 63-bit seed that depends only on the arguments."""
    return int.from_bytes(blake2b(repr((seed, *key)).encode(), digest_size=8).digest()) >> 1
