"""A plain text file, which is one document."""

import re
from pathlib import Path

from jengine.data.readers.json_rows import read_json
from jengine.data.readers.rows import MAX_ROW_BYTES, TOO_LONG, Spool
from jengine.data.readers.text_rows import BLANK, BOM, TextRows, open_text, to_bytes
from jengine.errors import DatumError

_JSON_ROWS = re.compile(rf'[{BLANK}]*(\[\s*)?\{{\s*"')


def read_document(path: Path, spool: Spool) -> TextRows:
    """A file that begins as JSON rows do is read as those, whatever its name."""
    with open_text(path) as file:
        text = file.read(MAX_ROW_BYTES + 1)
    if _JSON_ROWS.match(text):
        return read_json(path, spool)
    if len(to_bytes(text)) > MAX_ROW_BYTES:
        raise DatumError(f"{path}: a text file is one row, and this is {TOO_LONG}; cut it into files, and name a glob")
    rows = TextRows(path, spool, lambda document: {"text": document})
    if document := text.removeprefix(BOM).rstrip(BLANK):
        rows.add(1, to_bytes(document))
    return rows
