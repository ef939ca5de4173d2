"""Rows that say whether their reply is desirable, for KTO."""

from collections.abc import Mapping

from jengine.data.fields import as_weight, plain_cells, plain_name
from jengine.data.readers.rows import Row
from jengine.errors import DatumError

LABEL_COLUMNS = ("label", "kto_tag")


def take_label(given: Row, columns: Mapping[str, str]) -> tuple[Row, bool]:
    """The row without its label, and the label."""
    cells = plain_cells(given)
    names = [plain_name(columns["label"])] if "label" in columns else LABEL_COLUMNS
    labels = {name: as_weight(cells[name]) for name in names if cells.get(name) is not None}
    if not labels:
        raise DatumError(
            f"loss.name=kto needs a true or false under {names[0]!r}, got the columns {list(given)!r:.200}; "
            "data.columns.label maps another name"
        )
    for name, label in labels.items():
        if label not in (0, 1):
            raise DatumError(f"{name}: expected true, false, 1 or 0, got {cells[name]!r:.80}")
    if len(set(labels.values())) > 1:
        raise DatumError("its columns 'label' and 'kto_tag' disagree")
    return {key: x for key, x in given.items() if plain_name(key) not in labels}, bool(labels.popitem()[1])
