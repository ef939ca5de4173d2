"""The formats of a file, as people save them. All rows are model-written."""

import csv
import gzip
import io
import json
import random
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jengine
from data_support import exchange, load, renderer_of, texts
from jengine.data.readers import json_rows
from jengine.data.readers.rows import Spool
from jengine.data.sources import open_rows
from support import chat, write_rows

ROWS = [{"question": 'é, "x"; y?', "answer": "one\ntwo"}, {"question": "007", "answer": "NA\t😀"}]
EXPECTED = [exchange(row["question"], row["answer"]) for row in ROWS]


@pytest.fixture
def render(tiny_folder):
    return renderer_of(tiny_folder)


def as_csv(delimiter, rows=ROWS):
    writer = csv.DictWriter(file := io.StringIO(), rows[0], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


TEXTS = {
    "lines.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n\n" for row in ROWS),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(ROWS),
    "printed.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "comma.csv": as_csv(","),
    "semicolon.CSV": as_csv(";") + ";\n\n",
    "hint.csv": "sep=;\n" + as_csv(";"),
    "spaced.csv": as_csv("|").replace("|", ", "),
    "tab.tsv": as_csv("\t"),
    "joined.csv": as_csv(",", ROWS[:1]) + "\ufeff" + as_csv(",", ROWS[1:]),
}


@pytest.mark.parametrize("name", TEXTS)
def test_every_way_to_save_a_text_format_gives_the_same_datums(tmp_path, render, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            content = ("\n" + TEXTS[name]).replace("\n", newline).encode(encoding)
            (tmp_path / name).write_bytes(content)
            (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content))
            assert texts(tmp_path / name, render) == texts(tmp_path / f"{name}.gz", render) == EXPECTED


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_csv_cell_may_hold_messages(tmp_path, render, spell):
    reply = '[{"content": 1}]'
    (tmp_path / "a.csv").write_text(as_csv(",", [{"prompt": spell(chat("a")["messages"]), "completion": reply}]))
    assert texts(tmp_path / "a.csv", render) == [exchange("a", reply)]


def test_an_array_is_read_alike_wherever_its_chunks_end(tmp_path, monkeypatch):
    rng = random.Random(0)
    values = ['a"]\\', "😀\n", True, None, -1.5e-7, float("-inf"), [], {"b": [1, {}]}]
    rows = [{"x" * n: rng.choice(values) for n in range(rng.randrange(6))} for _ in range(40)]
    for chunk in range(1, 60):
        monkeypatch.setattr(json_rows, "_CHUNK", chunk)
        (tmp_path / "a.json").write_text(json.dumps(rows, indent=rng.choice([None, 1]), ensure_ascii=chunk % 2))
        assert list(open_rows(tmp_path / "a.json", Spool())) == rows


@pytest.mark.parametrize("name", ["lines.jsonl", "comma.csv"])
def test_lines_are_counted_in_a_file_from_windows(tmp_path, name):
    (tmp_path / name).write_bytes(TEXTS[name].replace("\n", "\r\n").encode("utf-8-sig"))
    rows = open_rows(tmp_path / name, Spool())
    assert list(rows) == ROWS
    assert str(rows.location(1)) == f"{tmp_path / name}, line {4 if name == 'comma.csv' else 3}"


def test_a_long_csv_cell_is_read_and_the_csv_modules_limit_stays(tmp_path):
    limit = csv.field_size_limit()
    (tmp_path / "a.csv").write_text("text\n" + "a" * (limit + 1))
    assert list(open_rows(tmp_path / "a.csv", Spool())) == [{"text": "a" * (limit + 1)}]
    assert csv.field_size_limit() == limit


def tool_row(name):
    call = {"function": {"name": name, "arguments": {name: 1}}}
    tool = {"name": name, "parameters": {"properties": {name: {"type": "integer"}}}}
    return {
        "messages": [{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": [call]}],
        "tools": [tool],
    }


def test_parquet_rows_borrow_no_keys_from_each_other(tmp_path):
    rows = [tool_row("fgh"[n % 3]) | {"id": n} for n in range(300)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=70)
    assert list(open_rows(tmp_path / "a.parquet", Spool())) == rows


def test_parquet_dictionaries_maps_and_json_are_plain_values(tmp_path):
    columns = {
        "text": pa.array(["a"]).dictionary_encode(),
        "map": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
        "json": pa.array(['{"k": null}'], pa.json_()),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert open_rows(tmp_path / "a.parquet", Spool())[0] == {"text": "a", "map": {"k": 1}, "json": {"k": None}}


def test_a_parquet_column_nested_too_deep_names_the_file(tmp_path):
    value = 1
    for _ in range(70):
        value = {"a": value}
    pq.write_table(pa.table({"deep": [value]}), tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(jengine.DatumError, match="a.parquet"):
        open_rows(tmp_path / "a.parquet", Spool())


def test_a_hub_data_set_is_read_by_split_without_borrowed_keys(tmp_path, monkeypatch):
    """The library reads a folder as it does a repository."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "set").mkdir()
    rows = [tool_row(name) for name in "fgh"]
    write_rows(folder / "train.jsonl", rows[:2])
    write_rows(folder / "test.jsonl", rows[:0:-1])
    train, test = (open_rows(Path(f"hub:{folder}{split}"), Spool()) for split in ("", ":default@test"))
    assert [[x[0], x[1], len(x)] for x in (train, test)] == [[*rows[:2], 2], [*rows[:0:-1], 2]]
    with pytest.raises(jengine.ConfigError, match="cannot be loaded: .*dev"):
        open_rows(Path(f"hub:{folder}@dev"), Spool())
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(jengine.ConfigError, match="hub extra"):
        open_rows(Path(f"hub:{folder}"), Spool())


def test_a_glob_reads_its_files_in_order_whatever_their_formats(tmp_path, render):
    (tmp_path / "b.csv").write_text(as_csv(";", ROWS[1:]))
    (tmp_path / "b.empty").touch()
    (tmp_path / "a[1].json").write_text(json.dumps(ROWS[:1]))
    assert texts(tmp_path / "*", render) == EXPECTED
    assert texts(tmp_path / "a[1].json", render) == EXPECTED[:1]
    for path, message in ((tmp_path / "*.parquet", "no such file"), (tmp_path, "a folder; name its files")):
        with pytest.raises(jengine.ConfigError, match=message):
            load(path, render)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[\n{"text": "a"},\n{"text":\n5}]', "line 3: text: expected a string"),
        ("a.json", b'[{"text": "a"}, 5]', "row 2: expected a JSON object"),
        ("a.json", b'[\n{"text": "a"},\n{\n"text" "b"}]', "line 4: not valid JSON: Expecting ':'"),
        ("a.json", b'[\n{"text": "a"}\n{"text": "b"}]', "line 3: not valid JSON: expected ','"),
        ("a.json", b'[\n{"text": "a"}', "line 2: .*ends inside its array"),
        ("a.json", b'[\n{"text": "a"},', "line 2: not valid JSON"),
        ("a.json", b"[]", "no usable row"),
        ("a.jsonl", b"", "no usable row"),
        ("a.csv", b"text\n", "no usable row"),
        ("a.csv", b'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: expected 2 cell.*got 3"),
        ("a.csv", b"prompt,completion,input\na,b\n", "line 2: expected 3 cell.*got 2"),
        ("a.csv", b'text\na\n"b\nc\n', "line 3: not valid CSV"),
        ("a.csv", b"text,text\na,b\n", "line 1: .*'text' appears twice"),
        ("a.csv", b"text\na\n\xe9\n", "line 3: not valid UTF-8"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16")[:-1], "not valid utf-16"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n')[:-9], "unfinished gzip"),
        ("a.parquet", b"PAR1 and no more", "unfinished Parquet"),
        ("a.csv", b"PK\x03\x04", "a zip archive or a workbook"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_reported_with_the_place_and_cause(tmp_path, render, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(jengine.JengineError, match=f"{name}.*{message}"):
        load(tmp_path / name, render)


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '\n{"text": "'), ("a.json", '[\n{"text": "'), ("a.csv", "text\n")]
)
def test_an_endless_line_is_refused_without_reading_it_all(tmp_path, render, name, start):
    with (tmp_path / name).open("wb") as file:
        file.write(start.encode() + b"a" * 2**25)
        file.truncate(2**36)  # Sparse.
    with pytest.raises(jengine.DatumError, match="line 2: longer than the limit of 16,777,216"):
        load(tmp_path / name, render, skip_broken=True)
    (tmp_path / name).unlink()


def test_a_file_that_changes_under_a_run_is_noticed(tmp_path):
    rows = open_rows(write_rows(tmp_path / "a.jsonl", [{"text": "a"}]), Spool())
    write_rows(tmp_path / "a.jsonl", [{"text": "b"}])
    with pytest.raises(jengine.ConfigError, match="a.jsonl: the file has changed"):
        rows[0]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_temporary_disk_is_named(tmp_path, render, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **settings: open("/dev/full", "wb", **settings))  # noqa: SIM115
    (tmp_path / "a.csv").write_text(as_csv(","))
    with pytest.raises(jengine.ConfigError, match="No space left on device; set TMPDIR"):
        load(tmp_path / "a.csv", render)
