"""Parquet files and the Hub's data sets, which both come as Arrow tables."""

import array
import bisect
import json
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from jengine.data.readers.records import Records, Row, Spool
from jengine.data.readers.text import MAX_ROW_BYTES
from jengine.errors import ConfigError, DatumError

_BLOCK_ROWS, _BLOCKS_READ = 32, 8
_BLOCK_BYTES = 2**20  # A block is read whole for each of its rows, which may hold images.


class ParquetRows:
    """Unpacked into small blocks, because a shuffled read would decompress a whole row group for each row."""

    def __init__(self, path: Path, spool: Spool) -> None:
        self.name, self._blocks, self._starts = str(path), Records(spool), array.array("q", [0])
        try:
            with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
                for batch in file.iter_batches(_BLOCK_ROWS * _BLOCKS_READ, use_threads=False):
                    rows = min(max(len(batch) * _BLOCK_BYTES // (batch.nbytes + 1), 1), _BLOCK_ROWS)
                    for at in range(0, len(batch), rows):
                        self._add(batch.slice(at, rows).replace_schema_metadata())
        except (pa.ArrowException, OSError) as error:
            raise DatumError(f"{path}: a damaged or unfinished Parquet file: {error}") from None
        self.size, self.checksum = self._blocks.totals()[0], _checksum([path])

    def _add(self, block: Any) -> None:
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), block.schema) as writer:
            writer.write_batch(block)
        self._blocks.extend([sink.getvalue().to_pybytes()])
        self._starts.append(self._starts[-1] + len(block))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        block = bisect.bisect_right(self._starts, index) - 1
        return _row(pa.ipc.open_stream(self._blocks[block]).read_next_batch().slice(index - self._starts[block], 1))

    def location(self, index: int) -> tuple[str, int]:
        return "row", index + 1


class HubRows:
    """`hub:NAME[:SUBSET][@SPLIT]`, read from the cache of the `datasets` library."""

    def __init__(self, name: str) -> None:
        if not (parts := re.fullmatch(r"hub:([^:@]+)(?::([^:@]+))?(?:@(.+))?", name)):
            raise ConfigError(f"{name}: expected hub:OWNER/NAME, then optionally :SUBSET and @SPLIT")
        try:
            import datasets
        except ImportError:
            raise ConfigError(f"{name}: Hub data sets need jengine's hub extra, or pip install datasets") from None
        try:
            self._rows = datasets.load_dataset(parts[1], parts[2], split=parts[3] or "train").with_format("arrow")
        except Exception as error:  # The library passes on the errors of its readers and of its HTTP client.
            raise ConfigError(f"{name}: cannot be loaded: {error}") from None
        files = [Path(file["filename"]) for file in self._rows.cache_files]
        self.name, self.size = name, self._rows.data.nbytes
        self.checksum = zlib.crc32((parts[3] or "train").encode(), _checksum(files))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        return _row(self._rows[index])

    def location(self, index: int) -> tuple[str, int]:
        return "row", index + 1


def _row(table: Any) -> Row:
    if table.nbytes > MAX_ROW_BYTES:
        raise DatumError(f"longer than the limit of {MAX_ROW_BYTES:,} bytes for a row")
    try:
        [values] = table.to_pylist()
        if len(values) < table.num_columns:
            raise ValueError("two columns have the same name")
        return {field.name: _plain(values[field.name], field.type) for field in table.schema}
    except (ValueError, OverflowError, RecursionError) as error:
        raise DatumError(f"cannot be read: {error}") from None


def _plain(value: Any, kind: Any) -> Any:
    """The value as JSON would give it. A struct has the keys of all rows, with null for those that this one lacks."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {x.name: _plain(value[x.name], x.type) for x in kind if value[x.name] is not None}
    if pa.types.is_map(kind):
        return {key: _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type") and not pa.types.is_primitive(kind.value_type):
        return [_plain(item, kind.value_type) for item in value]
    return value


def _checksum(paths: Iterable[Path]) -> int:
    checksum = 0
    for path in paths:
        with path.open("rb") as file:
            while chunk := file.read(2**20):
                checksum = zlib.crc32(chunk, checksum)
    return checksum
