"""The indexer's selection against a sort for each query."""

import jax
import numpy as np
import pytest

from jengine.kernels import indexer
from jengine.kernels.indexer import Index, IndexerSpec


def by_sorting(index, spec, place, first):
    """The keys that one query sees."""
    groups = [range(start, start + spec.group) for start in range(first, place + 2 - spec.group, spec.group)]
    scores = [np.maximum(index.queries[place] @ index.keys[group[-1]], 0).sum() for group in groups]
    best = np.argsort(np.negative(scores), kind="stable")[: spec.budget // spec.group]
    return {key for n in best for key in groups[n]} | set(range(first + len(groups) * spec.group, place + 1))


@pytest.mark.parametrize(("group", "budget"), [(1, 5), (4, 8), (3, 33)])
def test_each_query_of_packed_datums_sees_its_best_groups_and_the_unfinished_one(monkeypatch, group, budget):
    """Small integers make many ties. Some blocks of queries hold only Datums within the budget."""
    monkeypatch.setattr(indexer, "_QUERIES_AT_ONCE", 16)
    rng, spec = np.random.default_rng(0), IndexerSpec(2, 3, group, budget)
    lengths = [1, 70, budget + group - 1, *[3] * 12, budget + group, 2, 101]
    first = np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)
    index = Index(*(np.float32(rng.integers(-2, 3, (len(first), *shape))) for shape in ((2, 3), (3,))))
    places = np.r_[:40, 55 : len(first)]  # As under context parallelism.
    own = index._replace(queries=index.queries[places])
    words = np.asarray(jax.jit(indexer.select, static_argnums=1)(own, spec, places, first))
    bits = np.unpackbits(words.T.copy().view(np.uint8), axis=1, bitorder="little")
    for place, row in zip(places, bits, strict=True):
        seen = {key for key in range(first[place], place + 1) if row[key]}
        assert seen == by_sorting(index, spec, place, first[place]), place
