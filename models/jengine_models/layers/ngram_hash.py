"""Which rows of a table stand for the last few tokens. Each head has a prime number of rows of its own."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jengine.errors import ConfigError
from jengine_models.layers.config import count

HASH_DEFAULTS = {"ngram_size": 3, "heads_per_ngram": 8, "ngram_vocab_size_base": 20_000_000, "seed": 1234}
# The hash has 64 bits, which JAX has only on request. With digits of 4 bits, no step passes 32.
_DIGIT_BITS, _DIGITS = 4, 16
_SEED_STEP = 10007  # From one table to the next.


@dataclasses.dataclass(frozen=True)
class NgramHash:
    multipliers: tuple[int, ...]  # For a token, and for each one before it.
    sizes: tuple[int, ...]  # Of the heads: first those of two tokens, then those of three, and so on.
    end_id: int  # An n-gram does not reach back past this token.

    @classmethod
    def read(cls, config: Mapping[str, Any], table: int) -> "NgramHash":
        """Of the model's table with this number."""
        length, vocab_size = count(config, "ngram_size", least=2), config["vocab_size"]
        heads = (length - 1) * count(config, "heads_per_ngram")
        primes = _primes_from(count(config, "ngram_vocab_size_base"))
        sizes = tuple(itertools.islice(primes, table * heads, (table + 1) * heads))
        if sum(sizes) >= 2**30:
            raise ConfigError(f"ngram_vocab_size_base: expected under 2**30 rows in all, got {sum(sizes):,}")
        # Odd, and so small that a product with any id fits in an int64.
        randoms = itertools.islice(_splitmix64(count(config, "seed", least=0) + _SEED_STEP * table), 1, length + 1)
        multipliers = tuple(2 * (x % ((2**63 - 1) // vocab_size // 2)) + 1 for x in randoms)
        end = config["eos_token_id"]
        end = end[0] if isinstance(end, list) and end else end
        if type(end) is not int or not 0 <= end < vocab_size:
            raise ConfigError(f"eos_token_id: n-gram embeddings need a token's id, got {config['eos_token_id']!r}")
        return cls(multipliers, sizes, end)

    @property
    def offsets(self) -> tuple[int, ...]:
        return tuple(itertools.accumulate(self.sizes[:-1], initial=0))

    def rows(self, ids: jax.Array) -> jax.Array:
        """[tokens, heads], from [tokens, length] ids: a token's own, and then those before it, the nearest first."""
        ended = jnp.cumsum(ids.at[:, 0].set(-1) == self.end_id, axis=1) > 0
        ids = jnp.where(ended, self.end_id, ids).astype(jnp.uint32)
        # An n-gram's hash is the XOR of its ids' products with their multipliers.
        products = jnp.unstack(_product_digits(ids, self.multipliers), axis=2)
        hashes = jnp.stack(list(itertools.accumulate(products, jnp.bitwise_xor))[1:], axis=2)
        sizes = np.array(self.sizes, np.uint32).reshape(1, len(products) - 1, -1)
        rest = jnp.zeros((), jnp.uint32)
        for digit in hashes[::-1]:
            rest = ((rest << _DIGIT_BITS) + digit[..., None]) % sizes
        return rest.reshape(len(ids), -1).astype(jnp.int32) + np.array([self.offsets], np.int32)


def _product_digits(ids: jax.Array, multipliers: tuple[int, ...]) -> jax.Array:
    """[digits, tokens, length], the lowest digit first."""
    digits, carry, mask = [], jnp.zeros_like(ids), 2**_DIGIT_BITS - 1
    for place in range(_DIGITS):
        total = carry + ids * np.array([[(x >> _DIGIT_BITS * place) & mask for x in multipliers]], np.uint32)
        digits.append(total & mask)
        carry = total >> _DIGIT_BITS
    return jnp.stack(digits)


def _primes_from(start: int) -> Iterator[int]:
    return (n for n in itertools.count(max(start, 2)) if (n % np.arange(2, math.isqrt(n) + 1)).all())


def _splitmix64(state: int) -> Iterator[int]:
    """The generator of Steele, Lea and Flood (2014)."""
    while True:
        x = state = (state + 0x9E3779B97F4A7C15) % 2**64
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            x = (x ^ x >> shift) * multiplier % 2**64
        yield x ^ x >> 31
