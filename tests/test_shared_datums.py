"""Datums that each process reads for itself. test_processes.py has them on real processes."""

import dataclasses

import jax
import numpy as np
import pytest

import jengine
from jengine import SharedDatums
from support import datum, random_datums
from threads import on_processes


def shared(datums, **changes):
    lengths = [len(x.model_inputs["input_ids"]) for x in datums]
    given = {"lengths": lengths, "read": lambda indices: [datums[n] for n in indices], "example": datums[0]}
    return SharedDatums(**given | changes)


def test_shared_datums_give_the_batch_of_their_list(engine, state):
    datums = random_datums(0, [150, 3, 1, 140, 70, 99])
    found, expected = (jax.device_get(engine.collate(x)) for x in (shared(datums), datums))
    jax.tree.map(np.testing.assert_array_equal, dataclasses.replace(found, fingerprint=expected.fingerprint), expected)
    planned = engine.begin_accumulation(state, [shared(datums)])
    assert planned.status.fingerprints[0] == found.fingerprint != engine.collate(shared(datums[::-1])).fingerprint


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": []}, "lengths: expected a whole number of at least 1"),
        ({"lengths": [2, 0]}, "lengths: expected a whole number of at least 1"),
        ({"lengths": [2, 3.0]}, "lengths: expected a whole number"),
        ({"lengths": [2, 4]}, "Datum 1: expected 4 tokens, as in lengths, got 3"),
        ({"lengths": [2, 161]}, "Datum 1: input_ids: expected at most 160 tokens"),
        ({"image_tokens": [0]}, "image_tokens: expected 2 numbers"),
        ({"image_tokens": [0, 1]}, "this model takes no images"),
        ({"read": None}, "read: expected a function"),
        ({"read": lambda _: []}, "read: expected a list of 2 Datum"),
        ({"read": lambda _: [datum([1, 1]), None]}, "Datum 1: expected a jengine.Datum"),
        ({"example": None}, "example: expected a jengine.Datum"),
        ({"example": datum([1, 1], reward=1.0)}, "Datum 0: loss_fn_inputs: expected .*like the example"),
    ],
)
def test_datums_that_are_not_as_announced_are_refused(engine, changes, message):
    with pytest.raises(jengine.DatumError, match=message):
        engine.collate(shared(random_datums(0, [2, 3]), **changes))


def test_an_error_in_a_message_for_later_spares_the_exchange_that_carries_it():
    def refuse():
        raise jengine.DatumError("line 7")

    def run(group):
        later = group.gather_later(refuse if group.own == 2 else int)
        total = group.gather(lambda: group.own, sum)
        with pytest.raises(jengine.DatumError, match="^process 2: line 7$"):
            group.together(later)
        return total

    assert on_processes(3, run) == [3] * 3


def test_processes_that_never_answer_are_named():
    def run(group):
        if group.first:
            with pytest.raises(jengine.JengineError, match="process 1, 2 did not answer"):
                group.gather(int)

    on_processes(3, run, patience=0)
