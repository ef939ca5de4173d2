"""Warn before training if the model could not learn to end a reply, or if its export would not stop there."""

import datetime
import json
import logging
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np

from jengine.data.samples import Sample
from jengine.data.template import Template
from jengine.io.generation import generation_settings, listed
from jengine.io.tokenizer import end_of_turn
from jengine.model import Model
from jengine.model.loaded import WeightSource
from jengine.transforms.tables import tables_of, trained_ids

logger = logging.getLogger(__name__)
# The rows that no text trained are near copies of each other: their cosine is 0.9999 in SmolLM2-135M.
_COPY_COSINE = 0.999
_MOST_ROWS = 1024
# In 30 steps SmolLM2-135M learns its end token at this rate, and not at a fifth of it.
_LEAST_RATE = 1e-4


def check_end_tokens(model: Model, tokenizer: Any, samples: Sequence[Sample], learning_rate: float) -> None:
    """It looks at the special tokens that the samples train, since a tool call may end in one of its own."""
    special = np.array(sorted(tokenizer.added_tokens_decoder), int)
    trained, ends = set[int](), set[int]()
    for datum in (datum for sample in samples for datum in sample):
        targets, on = datum.loss_fn_inputs["target_tokens"], datum.loss_fn_inputs["weights"] > 0
        on_special = on & np.isin(targets, special)
        trained.update(targets[on_special].tolist())
        # A sample's last target may be only where it was cut.
        ends.update(targets[:-1][on_special[:-1] & ~on[1:]].tolist())
    names = tokenizer.convert_ids_to_tokens
    untrained = _untrained(model, sorted(trained), special, len(tokenizer))
    if untrained and (advice := _advice(model, untrained, names, learning_rate)):
        shown = ", ".join(map(repr, names(untrained)))
        logger.warning(
            "the embedding of %s is untrained, so this run may not teach the model to stop. %s", shown, advice
        )
    if (token := end_of_turn(tokenizer)) in trained.difference(untrained) and _is_blank(model, token):
        logger.warning("the end-of-turn token %r is untrained, so the model may be slow to learn to stop", names(token))
    stops = listed(generation_settings(model, tokenizer).get("eos_token_id"))
    if tokenizer.chat_template and (unstopped := ends.difference(stops)):
        _check_stops(tokenizer, unstopped)


def _check_stops(tokenizer: Any, unstopped: set[int]) -> None:
    """A token that closes only a chat's earlier replies may also end reasoning, so it must not become a stop token."""
    names = tokenizer.convert_ids_to_tokens
    inner = Template(tokenizer, datetime.date.today(), {}).closers[1:]
    if earlier := [token for token in unstopped if names(token) in inner]:
        logger.warning(
            "a chat's earlier replies end in %r, at which the export will not stop; "
            "data.turns=each trains every reply as a last one",
            names(earlier[0]),
        )
    if others := sorted(unstopped.difference(earlier)):
        logger.warning(
            "some replies end in %s, at which the export will not stop; add id(s) %s to its generation_config.json",
            ", ".join(map(repr, names(others))),
            ", ".join(map(str, others)),
        )


def _advice(model: Model, untrained: list[int], names: Any, learning_rate: float) -> str | None:
    """What to set so that these rows are learnt. None if the run learns them."""
    if model.lora is None:
        return "Take the head out of model.freeze"
    chosen = trained_ids(model.architecture.tuning.trained_rows)
    settings = []
    if missing := [token for token in untrained if token not in chosen]:
        tokens = json.dumps(names(chosen + missing), ensure_ascii=False, separators=(",", ":"))
        settings.append(shlex.quote(f"model.lora.tokens={tokens}"))
    if learning_rate < _LEAST_RATE:
        settings.append("optimizer.learning_rate=2e-4")
    return f"Train it with {' '.join(settings)}" if settings else None


def _untrained(model: Model, ids: list[int], special: np.ndarray, known: int) -> list[int]:
    """Those of `ids` whose rows of the head are 0 or copies of another. None are, if all the head trains."""
    architecture, source = model.architecture, model.source
    heads = [(name, table.tensor) for name, table in tables_of(architecture).items() if table.part == "head"]
    if source is None or not heads or not ids:
        return []
    name, tensor = heads[0]
    if architecture.tensors[tensor].trainable or name in architecture.tuning.adapters:
        return []
    size = architecture.sizes.vocab_size
    # The other special tokens, and the rows past the tokenizer's, are where copies lie.
    others = [token for token in (*special[:_MOST_ROWS].tolist(), *range(known, size)[:_MOST_ROWS]) if token < size]
    compared = sorted({*ids, *others})
    values = np.concatenate([source.read(tensor, (slice(token, token + 1),)) for token in compared])
    lengths = np.linalg.norm(values, axis=-1)
    directions = values / np.maximum(lengths, 1e-30)[:, None]
    at = np.searchsorted(compared, ids)
    copies = (directions[at] @ directions.T > _COPY_COSINE).sum(axis=1) > 1
    return [
        token
        for token, flag in zip(ids, copies | (lengths[at] < _least_length(source, tensor, size)), strict=True)
        if flag
    ]


def _is_blank(model: Model, token: Any) -> bool:
    """Some base models ship an embedding of zeros for their chat tokens."""
    source, table = model.source, model.architecture.embed.names.get("weight")
    if source is None or table is None:
        return False
    length = np.linalg.norm(source.read(table, (slice(token, token + 1),)))
    return bool(length < _least_length(source, table, model.architecture.sizes.vocab_size))


def _least_length(source: WeightSource, table: str, size: int) -> float:
    """A row that is shorter than this counts as 0."""
    rows = source.read(table, (slice(0, min(_MOST_ROWS, size)),))
    return 0.01 * float(np.median(np.linalg.norm(rows, axis=-1)))
