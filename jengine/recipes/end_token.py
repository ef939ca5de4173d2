"""Warn before training if the model could not learn to end a reply."""

import logging

import numpy as np

from jengine.data.chat import Renderer
from jengine.model import Model

logger = logging.getLogger(__name__)


def check_end_token(model: Model, renderer: Renderer) -> None:
    """Base models often ship a zero embedding for their chat tokens, and then rarely learn to stop."""
    token = renderer.end_of_turn
    vocab_size = model.architecture.sizes.vocab_size
    table = model.architecture.embed.names.get("weight")
    if model.source is None or table is None or token is None or token >= vocab_size:
        return
    usual = np.median(np.linalg.norm(model.source.read(table, (slice(0, min(1024, vocab_size)),)), axis=-1))
    if np.linalg.norm(model.source.read(table, (slice(token, token + 1),))) < 0.01 * usual:
        name = renderer.tokenizer.convert_ids_to_tokens(token)
        logger.warning(
            "the embedding of the end-of-turn token %r is untrained, so the model may not learn to stop", name
        )
