"""Which samples each step gets. A row's first token is its id."""

import collections
import datetime
import json

import numpy as np
import pytest

import jengine
from data_support import marked, renderer_of
from jengine.cli.main import main
from jengine.data import preflight
from jengine.data.batch_sampler import BatchSampler
from jengine.data.chat import Renderer
from jengine.data.dataset import Dataset, RowResult
from jengine.io.tokenizer import load_tokenizer
from jengine.parallel.group import Group
from jengine.recipes.config.load import load_config
from jengine.recipes.loader import DataLoader, check_files, first_day
from jengine.recipes.objectives import datums_of
from support import CHATML, VOCAB, chat, write_rows, write_tokenizer
from threads import on_processes

ALONE = Group((0,), 0)


def rows_of(ids):
    return [{"input_ids": [n, 1, 2]} for n in ids]


def all_datums(batch):
    return batch.read(list(range(len(batch)))) if isinstance(batch, jengine.SharedDatums) else datums_of(batch)


def ids_of(batches):
    return [[int(datum.model_inputs["input_ids"][0]) for datum in all_datums(batch)] for batch in batches]


@pytest.fixture
def make(tiny_folder):
    def make(train, *settings, group=ALONE):
        config = load_config({"model.name": "m", "train.batch_size": 4}, [f"data.train={train}", *settings])
        check_files(config)
        return DataLoader(config, renderer_of(tiny_folder), VOCAB, group)

    return make


@pytest.fixture
def large(monkeypatch):
    """Any data is large, and only a source's first and last rows are checked before training."""
    for name, value in {
        "RENDER_ALL": (0, 0),
        "PARSE_ALL": (0, 0),
        "_SAMPLED_ROWS": 2,
        "_MIN_SAMPLED_ROWS_PER_SOURCE": 2,
    }.items():
        monkeypatch.setattr(preflight, name, value)


def test_a_resumed_run_gets_the_remaining_samples_and_reads_no_others(tmp_path, make, request, monkeypatch):
    path = write_rows(tmp_path / "rows.jsonl", rows_of(range(11)))
    unbroken = ids_of(make(path).batches(1, 9))
    epochs = [[n for batch in unbroken[at : at + 3] for n in batch] for at in (0, 3, 6)]
    assert all(sorted(epoch) == list(range(11)) for epoch in epochs) and len(set(map(tuple, epochs))) == 3
    assert ids_of(make(path, "train.seed=1").batches(1, 3)) not in (unbroken[:3], unbroken[3:6])

    request.getfixturevalue("large")
    loader, read, get = make(path), [], Dataset.without_pixels
    monkeypatch.setattr(Dataset, "without_pixels", lambda self, number: read.append(number) or get(self, number))
    assert ids_of(loader.batches(5, 9)) == unbroken[4:]
    assert sorted(read) == sorted(n for batch in unbroken[4:] for n in batch)
    assert len(next(loader.batches(3 * 10**12 + 1, 10**13))) == 4


@pytest.mark.parametrize("count", [2, 5])
def test_every_process_count_gets_the_same_steps_and_counts(tmp_path, make, large, caplog, count):
    rows = rows_of(range(11))
    rows[3], rows[6] = {"text": 5}, {"input_ids": [6] * 9}
    settings = write_rows(tmp_path / "rows.jsonl", rows), "data.skip_broken=true", "data.max_length=4"

    def run(group):
        loader = make(*settings, group=group)
        batches = ids_of(loader.batches(1, 6))
        loader.report()
        return batches

    found = on_processes(count, run)
    assert caplog.text.count("lines 4, 4: skipped as broken (2 rows); the first: text: expected") == 1
    assert caplog.text.count("lines 7, 7: cut to max_length=4, which loses 10 target") == 1
    alone = run(ALONE)
    assert found == [alone] * count
    assert sorted(n for batch in alone[:3] for n in batch) == [0, 1, 2, 4, 5, 6, 7, 8, 9, 10]


def test_a_broken_row_met_in_training_stops_every_process_at_its_step(tmp_path, make, large):
    rows = rows_of(range(11))
    steps = ids_of(make(write_rows(tmp_path / "rows.jsonl", rows)).batches(1, 3))
    broken = next(n for n in steps[2] if n not in (0, 10))
    rows[broken] = {"text": 5}
    path = write_rows(tmp_path / "rows.jsonl", rows)

    def run(group):
        batches = make(path, group=group).batches(1, 9)
        next(batches), next(batches)
        with pytest.raises(jengine.DatumError, match=f"line {broken + 1}: text: .*data.skip_broken=true") as error:
            next(batches)
        return str(error.value)

    assert len(set(on_processes(3, run))) == 1
    assert ids_of(make(path).batches(1, 2)) == steps[:2]
    assert make(path, "data.skip_broken=true").identity == make(path).identity


def test_a_step_whose_rows_are_all_skipped_has_no_weight(tmp_path, make, large):
    path = write_rows(tmp_path / "rows.jsonl", [*rows_of([0]), {"text": " "}, *rows_of([2])])
    batches = make(path, "train.batch_size=1").batches(1, 3)
    assert sorted(datum.loss_fn_inputs["weights"].sum() for [[datum]] in batches) == [0, 2, 2]

    def run(group):
        batches = make(path, "train.batch_size=1", group=group).batches(1, 3)
        return sorted(datum.loss_fn_inputs["weights"].sum() for [datum] in map(all_datums, batches))

    assert on_processes(2, run) == [[0, 2, 2]] * 2


def test_a_row_that_changes_after_another_process_measured_it_is_refused(tmp_path, make, large, monkeypatch):
    path = write_rows(tmp_path / "rows.jsonl", rows_of(range(4)))
    batch, _ = on_processes(2, lambda group: next(make(path, group=group).batches(1, 1)))
    shorter = RowResult((jengine.Datum.from_tokens([1, 2]),), [])
    monkeypatch.setattr(Dataset, "piece", lambda *_, **__: shorter)
    with pytest.raises(jengine.DatumError, match=r"line \d: the row has changed since it was measured"):
        batch.read([1])


def test_more_is_checked_before_training_the_smaller_the_data(tmp_path, make, large, monkeypatch):
    path = write_rows(tmp_path / "rows.jsonl", [*rows_of([0]), {"txet": "a"}, *rows_of([2])])
    assert make(path).samples_per_epoch == 3
    with pytest.raises(jengine.ConfigError, match="would not fit train.microbatch_tokens=64"):
        make(path, "train.microbatch_tokens=64")
    write_rows(tmp_path / "a.jsonl", [*rows_of([0]), {"txet": "a"}])
    with pytest.raises(jengine.DatumError, match="a.jsonl, line 2"):
        make(tmp_path / "*.jsonl")
    monkeypatch.setattr(preflight, "PARSE_ALL", (3, 1000))
    with pytest.raises(jengine.DatumError, match="rows.jsonl, line 2"):
        make(path)


def test_a_large_file_is_known_by_every_row_and_not_by_its_name_or_line_ends(tmp_path, make, large):
    path = write_rows(tmp_path / "rows.jsonl", rows_of([0, 1, 2]))
    (tmp_path / "copy.jsonl").write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-16"))
    identity = json.loads(json.dumps(make(path).identity))
    assert make(tmp_path / "copy.jsonl").identity == identity != make(path, "data.max_length=9").identity
    assert make(write_rows(path, rows_of([0, 7, 2]))).identity != identity


def test_a_template_that_shows_the_date_keeps_the_first_day_of_a_run(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, "{{ strftime_now('%d %b %Y') }}" + CHATML))
    rows = write_rows(tmp_path / "rows.jsonl", [chat("a", "b")])
    config = load_config({"model.name": "m", "data.train": rows, "output_dir": tmp_path})
    first = Renderer(tokenizer, date=datetime.date(2020, 2, 3))
    later = Renderer(tokenizer, date=first_day(tmp_path))
    identity = DataLoader(config, first, VOCAB, ALONE).identity
    assert DataLoader(config, later, VOCAB, ALONE).identity != identity
    (tmp_path / "run.json").write_text(json.dumps({"identity": identity}))
    later = Renderer(tokenizer, date=first_day(tmp_path))
    resumed = DataLoader(config, later, VOCAB, ALONE)
    assert resumed.identity == identity and marked(resumed.checked[0][0], later).startswith("03 Feb 2020")


def test_held_out_rows_come_once_in_order(tmp_path, make, request):
    ids = [n % 250 for n in range(300)]
    path = write_rows(tmp_path / "rows.jsonl", rows_of(ids))
    assert make(path).held_out is None
    assert ids_of(make(path, f"data.eval={path}").held_out.batches(0)) == [ids[:256], ids[256:]]
    request.getfixturevalue("large")
    assert ids_of(make(path, f"data.eval={path}").held_out.batches(0)) == [ids[:256], ids[256:]]


def test_files_mix_by_weight_each_with_its_own_columns(tmp_path, make):
    few = write_rows(tmp_path / "few.jsonl", [{"ids": [n, 1]} for n in range(3)])
    many = write_rows(tmp_path / "many.jsonl", [*rows_of(range(10, 19)), {"text": ""}])
    loader = make(f"[{{path: {few}, weight: 3, columns: {{input_ids: ids}}}}, {{path: {many}, weight: 1}}]")
    seen = collections.Counter(n for batch in ids_of(loader.batches(1, 9)) for n in batch)
    assert seen == dict.fromkeys(range(3), 9) | dict.fromkeys(range(10, 19), 1)
    joined = make(f"[{few}, {many}]", "data.columns.input_ids=ids")
    assert sorted(n for batch in ids_of(joined.batches(1, 3)) for n in batch) == [0, 1, 2, *range(10, 19)]
    assert joined.identity != loader.identity


@pytest.mark.parametrize("seed", range(10))
def test_a_source_fills_its_share_and_uses_its_samples_evenly(seed):
    rng = np.random.default_rng(seed)
    sizes, weights = rng.integers(1, 60, 4).tolist(), rng.lognormal(0, 2, 4).tolist()
    order, total, counts = BatchSampler(sizes, 1000, seed, weights), sum(sizes), 0
    for epoch in range(1, 6):
        counts += np.bincount(order.batch(epoch), minlength=total)
        parts = np.split(counts, np.cumsum(sizes)[:-1])
        assert counts.sum() == epoch * total and all(np.ptp(part) <= 1 and part.any() for part in parts)
        np.testing.assert_allclose([x.sum() / epoch for x in parts], np.divide(weights, sum(weights)) * total, atol=3)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.train=[]", "data.train: expected one or more files"),
        ("data.train=[a, {path: b, weight: 1}]", "a weight for each or for none"),
        ("data.train=[{path: a, weight: 0}]", "data.train.0.weight: .*greater than 0"),
        ("data.train=[{path: a, wieght: 1}]", "did you mean 'weight'"),
        ("data.columns.body=text", "data.columns: write NAME: YOUR_COLUMN"),
        ("data.eval=hub:a/b", "name the split"),
        ("data.eval=[{path: 'hub:a/b@test', weight: 1}]", "take no weight"),
    ],
)
def test_a_bad_data_setting_is_named(make, setting, message):
    with pytest.raises(jengine.ConfigError, match=message):
        make(__file__, setting)


@pytest.mark.filterwarnings("error")
def test_a_mix_survives_the_record_of_a_run():
    config = load_config({"model.name": "m", "data.train": [{"path": "a", "weight": 2}]})
    assert load_config(json.loads(json.dumps(config.model_dump(mode="json")))) == load_config(config) == config


@pytest.mark.parametrize("size", ["small", "large"])
def test_inspect_gives_lengths_targets_and_packing(tmp_path, tiny_folder, capsys, request, size):
    if size == "large":
        request.getfixturevalue("large")
    path = write_rows(tmp_path / "rows.jsonl", [{"body": "a" * n} for n in (10, 200, 0, 30, 16)])
    flags = ["--columns", "text=body", "--microbatch-tokens", "256", "--limit", "0"]
    assert main(["inspect", str(path), "--model", str(tiny_folder), *flags]) == 0
    printed, log = capsys.readouterr()
    assert "line 3: skipped" in log
    assert [" ".join(line.replace("#", "").split()) for line in printed.splitlines()] == [
        "--- 4 samples, 260 tokens, 256 trained; trained tokens are in ⟦ ⟧",
        "tokens in a Datum: least 11, median 17, 99th percentile 201, most 201",
        "targets in a Datum: least 10, median 16, 99th percentile 200, most 200",
        "length histogram:",
        *("9 to 16 1", "17 to 32 2", "33 to 64 0", "65 to 128 0", "129 to 256 1"),
        # Without packing, the longest has a micro-batch to itself and the other three share one.
        "packing efficiency: 100.0% on one GPU with batches of 8; 50.0% without packing",
    ]


@pytest.mark.parametrize("size", ["small", "large"])
def test_a_held_out_share_is_the_same_rows_at_every_launch_and_none_of_them_is_trained(tmp_path, make, request, size):
    if size == "large":
        request.getfixturevalue("large")
    write_rows(tmp_path / "a.jsonl", rows_of(range(12)))
    write_rows(tmp_path / "b.jsonl", rows_of(range(12, 20)))
    loader, again = (make(tmp_path / "*.jsonl", "data.eval_share=0.2", f"train.seed={seed}") for seed in (0, 1))
    [held_out], trained = ids_of(loader.held_out.batches(0)), np.concatenate(ids_of(loader.batches(1, 4))).tolist()
    assert len(held_out) == 4 and sorted(held_out + trained) == list(range(20))
    assert ids_of(again.held_out.batches(0)) == [held_out] and loader.held_out.names == ["data.eval_share"]
    assert loader.identity != make(tmp_path / "*.jsonl", "data.eval_share=0.25").identity
    with pytest.raises(jengine.ConfigError, match="leaves none of the 20 row"):
        make(tmp_path / "*.jsonl", "data.eval_share=0.99")


def test_each_held_out_file_has_its_own_batches(tmp_path, make):
    first = write_rows(tmp_path / "a.jsonl", [{"text": " "}, *rows_of([1, 2])])
    second = write_rows(tmp_path / "b.jsonl", rows_of([3]))
    held_out = make(first, f"data.eval={tmp_path / '*.jsonl'}").held_out
    assert held_out.names == [str(first), str(second)]
    assert [ids_of(held_out.batches(index)) for index in range(2)] == [[[1, 2]], [[3]]]


def test_the_pieces_of_a_split_row_are_samples_of_their_own_in_large_data_too(tmp_path, make, large):
    path = write_rows(tmp_path / "rows.jsonl", [{"input_ids": list(range(start, start + 7))} for start in (0, 10, 20)])
    loader = make(path, "data.overlong=split", "data.max_length=3")
    steps = ids_of(loader.batches(1, loader.steps_per_epoch))
    assert list(map(len, steps)) == [4, 4, 1] and sorted(np.concatenate(steps)) == [0, 2, 4, 10, 12, 14, 20, 22, 24]


def test_a_column_that_only_a_late_row_has_is_named_when_that_row_is_read(tmp_path, make, large, caplog):
    rows = rows_of(range(3))
    rows[1]["late"] = 1
    loader = make(write_rows(tmp_path / "rows.jsonl", rows))
    assert "late" not in "".join(caplog.messages).replace(str(tmp_path), "")
    list(loader.batches(1, 2))
    assert caplog.text.count("passed over: late") == 1
