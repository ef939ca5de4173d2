"""From a path, a glob or a Hub name to rows."""

import errno
import glob
import os
import re
from collections.abc import Callable
from pathlib import Path

from jengine.data.readers.csv_rows import read_csv
from jengine.data.readers.document import read_document
from jengine.data.readers.json_rows import read_json
from jengine.data.readers.rows import Rows, Spool
from jengine.errors import ConfigError

_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"(\xb5/\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"version https://git-lfs": "only a Git LFS pointer",
}


def find_files(pattern: Path) -> list[Path]:
    """The files that `pattern` names, in an order that is the same on every machine."""
    if os.path.isfile(pattern) or is_hub(pattern):
        return [pattern]
    if os.path.isdir(pattern):
        raise ConfigError(f"{pattern}: a folder; name its files with a glob, such as '{pattern / '*.jsonl'}'")
    if os.path.exists(pattern):
        raise ConfigError(f"{pattern}: expected a regular file, which can be read in any order")
    if not (found := sorted(filter(os.path.isfile, glob.glob(str(pattern), recursive=True)))):
        raise ConfigError(f"{pattern}: no such file")
    return [Path(path) for path in found]


def is_hub(path: Path | str) -> bool:
    return str(path).startswith("hub:")


def open_rows(path: Path, spool: Spool) -> Rows:
    if is_hub(path):
        from jengine.data.readers.arrow_rows import HubRows

        return HubRows(str(path))
    try:
        rows = _reader_for(path)(path, spool)
        spool.flush()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # Only the spool is written to.
            problem = f"cannot unpack the data into a temporary file: {error.strerror}"
            raise ConfigError(f"{problem}; set TMPDIR to a larger disk") from None
        raise ConfigError(f"{path}: {error.strerror or error}") from None
    return rows


def _reader_for(path: Path) -> Callable[[Path, Spool], Rows]:
    """CSV and text are recognised by their suffixes, and every other format by its first bytes."""
    with path.open("rb") as file:
        start = file.read(32)
    for magic, kind in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise ConfigError(f"{path}: {kind}; expected JSONL, JSON, CSV or text, plain or gzipped, or Parquet")
    if start.startswith(b"PAR1"):
        from jengine.data.readers.arrow_rows import ParquetRows

        return ParquetRows
    if re.search(r"\.(txt|md)(\.gz)?$", path.name.lower()):
        return read_document
    return read_csv if re.search(r"\.[ct]sv(\.gz)?$", path.name.lower()) else read_json
