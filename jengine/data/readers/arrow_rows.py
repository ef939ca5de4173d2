"""Parquet files and the Hub's data sets, which both come as Arrow tables."""

import array
import bisect
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from jengine.data.readers.rows import MAX_ROW_BYTES, TOO_LONG, Row, Rows, Spool
from jengine.errors import ConfigError, DatumError

# Reading a row reads its whole block, so blocks are small. The limit in bytes is for rows with images.
_BLOCK_ROWS, _BLOCK_BYTES = 32, 2**20


class ParquetRows(Rows):
    """The file is unpacked into small blocks. A shuffled read would otherwise decompress a row group for each row."""

    def __init__(self, path: Path, spool: Spool) -> None:
        self._spool = spool
        self._first_rows = array.array("q", [0])
        self._offsets = array.array("q", [spool.size])
        for rows, block in _blocks(path):
            spool.append(block)
            self._first_rows.append(self._first_rows[-1] + rows)
            self._offsets.append(spool.size)
        self.name = str(path)
        self.size = self._offsets[-1] - self._offsets[0]
        self.checksum = _checksum([path])

    def __len__(self) -> int:
        return self._first_rows[-1]

    def __getitem__(self, index: int) -> Row:
        number = bisect.bisect_right(self._first_rows, index) - 1
        start, end = self._offsets[number], self._offsets[number + 1]
        block = pa.ipc.open_stream(self._spool.read(start, end - start)).read_next_batch()
        return _to_row(block.slice(index - self._first_rows[number], 1))


class HubRows(Rows):
    """`hub:NAME[:SUBSET][@SPLIT]`, read from the cache of the `datasets` library."""

    def __init__(self, name: str) -> None:
        if not (match := re.fullmatch(r"hub:([^:@]+)(?::([^:@]+))?(?:@(.+))?", name)):
            raise ConfigError(f"{name}: expected hub:OWNER/NAME, then optionally :SUBSET and @SPLIT")
        split = match[3] or "train"
        try:
            import datasets
        except ImportError:
            raise ConfigError(f"{name}: Hub data sets need jengine's hub extra, or pip install datasets") from None
        try:
            self._dataset = datasets.load_dataset(match[1], match[2], split=split).with_format("arrow")
        except Exception as error:  # The library passes on the errors of its readers and of its HTTP client.
            raise ConfigError(f"{name}: cannot be loaded: {error}") from None
        self.name = name
        self.size = self._dataset.data.nbytes
        self.checksum = zlib.crc32(split.encode(), _checksum(file["filename"] for file in self._dataset.cache_files))

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Row:
        return _to_row(self._dataset[index])


def _blocks(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each block's number of rows, and the block as an Arrow stream."""
    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            for batch in file.iter_batches(8 * _BLOCK_ROWS, use_threads=False):
                rows_that_fit = len(batch) * _BLOCK_BYTES // (batch.nbytes + 1)
                rows = min(max(rows_that_fit, 1), _BLOCK_ROWS)
                for start in range(0, len(batch), rows):
                    block = batch.slice(start, rows).replace_schema_metadata()
                    buffer = pa.BufferOutputStream()
                    with pa.ipc.new_stream(buffer, block.schema) as writer:
                        writer.write_batch(block)
                    yield len(block), buffer.getvalue().to_pybytes()
    except (pa.ArrowException, OSError) as error:
        raise DatumError(f"{path}: a damaged or unfinished Parquet file: {error}") from None


def _to_row(table: Any) -> Row:
    if table.nbytes > MAX_ROW_BYTES:
        raise DatumError(TOO_LONG)
    try:
        [values] = table.to_pylist()
        if len(values) < table.num_columns:
            raise ValueError("two columns have the same name")
        return {field.name: _as_json(values[field.name], field.type) for field in table.schema}
    except (ValueError, OverflowError, RecursionError) as error:
        raise DatumError(f"cannot be read: {error}") from None


def _as_json(value: Any, arrow_type: Any) -> Any:
    """The value as a JSON file would give it. Null fields are dropped, because a struct has the keys of all rows."""
    if value is None:
        return None
    if getattr(arrow_type, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if pa.types.is_struct(arrow_type):
        fields = [field for field in arrow_type if value[field.name] is not None]
        return {field.name: _as_json(value[field.name], field.type) for field in fields}
    if pa.types.is_map(arrow_type):
        return {key: _as_json(item, arrow_type.item_type) for key, item in value}
    item_type = getattr(arrow_type, "value_type", None)
    if isinstance(value, list) and item_type is not None and not pa.types.is_primitive(item_type):
        return [_as_json(item, item_type) for item in value]
    return value


def _checksum(paths: Iterable[Path | str]) -> int:
    checksum = 0
    for path in paths:
        with open(path, "rb") as file:
            while chunk := file.read(2**20):
                checksum = zlib.crc32(chunk, checksum)
    return checksum
