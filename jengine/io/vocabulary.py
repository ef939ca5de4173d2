"""New tokens: their ids, the tables' size, and the rows that they start from."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jengine.errors import ConfigError
from jengine.model import Architecture
from jengine.model.loaded import LeftOut, WeightSource
from jengine.transforms.tables import tables_of

# For each new id, the ids whose mean row it starts from. With none, it takes the mean of the table's first rows.
NewRows = Mapping[int, Sequence[int]]
_ROWS_AVERAGED = 1024


def check_new_tokens(tokens: Any) -> list[str]:
    tokens = [] if tokens is None else [tokens] if isinstance(tokens, str) else tokens
    if not isinstance(tokens, Sequence) or not all(isinstance(token, str) and token.strip() for token in tokens):
        raise ConfigError(f"new_tokens: expected a list of texts such as '<|tool|>', got {tokens!r:.80}")
    return list(dict.fromkeys(tokens))


def add_tokens(tokenizer: Any, tokens: Sequence[str], vocab_size: int) -> NewRows:
    """Add them as special tokens. One that the model already has keeps its id and its rows."""
    known = tokenizer.get_vocab()
    rowless = [token for token in tokens if known.get(token, vocab_size) >= vocab_size]
    pieces = {token: tokenizer.encode(token, add_special_tokens=False) for token in rowless}
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    rows = {tokenizer.convert_tokens_to_ids(token): [x for x in ids if x < vocab_size] for token, ids in pieces.items()}
    if taken := rows.keys() & {token for text, token in known.items() if text not in pieces}:
        raise ConfigError(f"new_tokens: the tokenizer's ids have gaps, so it would give out {min(taken)} twice")
    return rows


def token_ids(tokenizer: Any, tokens: Sequence[int | str]) -> list[int]:
    """Of tokens that are given as ids, as the vocabulary spells them, or as the text of one token."""
    vocabulary, ids = tokenizer.get_vocab(), []
    for token in tokens:
        if isinstance(token, int) or token in vocabulary:
            ids.append(vocabulary.get(token, token))
        elif len(pieces := tokenizer.encode(token, add_special_tokens=False)) == 1:
            ids += pieces
        else:
            raise ConfigError(f"lora.tokens: {token!r} is not one token of this model; new_tokens would add it")
    return ids


def with_vocab_size(config: Mapping[str, Any], size: int) -> dict[str, Any]:
    """A model that takes images has the size in its `text_config`, and may repeat it outside."""
    if "text_config" not in config:
        return {**config, "vocab_size": size}
    outer = {"vocab_size": size} if "vocab_size" in config else {}
    return {**config, **outer, "text_config": {**config["text_config"], "vocab_size": size}}


def table_tensors(architecture: Architecture) -> set[str]:
    """Those whose rows new tokens change."""
    tables = tables_of(architecture)
    if {table.part for table in tables.values()} != {"embed", "head"}:
        raise ConfigError("new_tokens: this model's family does not declare its embedding and its head as tables")
    return {table.tensor for table in tables.values()}


class WithNewRows:
    """A WeightSource whose tables have rows for new tokens: spare ones, or ones past the end of the file's."""

    def __init__(self, source: WeightSource, tables: Collection[str], rows: NewRows, stored_size: int) -> None:
        self._source, self._tables, self._rows, self._stored_size = source, tables, rows, stored_size
        self._size = max(stored_size, max(rows) + 1)
        self.spellings = source.spellings

    @property
    def left_out(self) -> Mapping[str, LeftOut]:
        """A prediction layer may have tables of its own, which must keep to the config's size too."""
        width = self._source.read(min(self._tables), (slice(0, 1),)).shape[1]
        grown = {
            name: x._replace(shape=(self._size, width), read=functools.partial(self._grown, x))
            for name, x in self._source.left_out.items()
            if x.shape == (self._stored_size, width)
        }
        return {**self._source.left_out, **grown}

    def _grown(self, tensor: LeftOut) -> np.ndarray:
        table = tensor.read()
        usual = table[:_ROWS_AVERAGED].astype(np.float32).mean(axis=0).astype(table.dtype)
        return np.concatenate([table, np.tile(usual, (self._size - self._stored_size, 1))])

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        if name not in self._tables:
            return self._source.read(name, index)
        wanted, columns = range(self._size)[index[0] if index else slice(None)], index[1:]
        usual = self._source.read(name, (slice(0, _ROWS_AVERAGED),)).mean(axis=0)[columns]
        table = np.tile(usual, (len(wanted), 1))
        if (stop := min(wanted.stop, self._stored_size)) > wanted.start:
            table[: stop - wanted.start] = self._source.read(name, (slice(wanted.start, stop), *columns))
        for token, pieces in self._rows.items():
            if token in wanted and pieces:
                rows = [self._source.read(name, (slice(piece, piece + 1),))[0] for piece in pieces]
                table[token - wanted.start] = np.mean(rows, axis=0)[columns]
        return table
