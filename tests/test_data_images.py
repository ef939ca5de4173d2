"""Rows with images. Ids and pixels are compared with those of transformers' own processors."""

import base64
import dataclasses
import functools
import json
import re
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from PIL import Image

import data_support
import jengine
from image_support import FAMILIES, IMAGE, encoded, noise, reference_of, renderer_of, write_model
from jengine.batching.samples import check_datums, fingerprint
from jengine.batching.shared import checked_example, read_samples
from jengine.cli.main import main
from jengine.data import preflight
from jengine.data.dataset import Dataset, Source
from jengine.data.images import ImageFile
from jengine.data.samples import SampleSettings
from jengine.errors import ConfigError, DatumError
from jengine.io.hub import locate
from jengine.parallel.group import Group
from jengine.recipes.config.load import load_config
from jengine.recipes.loader import DataLoader
from support import chat, make_mesh, write_rows
from threads import on_processes

WIDE, TALL = noise(50, 20), noise(17, 40)
PART = {"type": "image"}
EACH_FAMILY = pytest.mark.parametrize("family", FAMILIES)
render_with, reference = functools.cache(renderer_of), functools.cache(reference_of)


def text(words):
    return {"type": "text", "text": words}


def asking(*images, **row):
    return chat("<image>" * len(images) + "?", "A") | {"images": list(images)} | row


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: write_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture
def file(tmp_path):
    """Beside two images."""
    WIDE.save(tmp_path / "wide.png")
    TALL.save(tmp_path / "tall.png")
    return tmp_path / "rows.jsonl"


@pytest.fixture
def read(folders, file):
    def read(row, family="qwen3_vl", max_pixels=None, columns=None, **rules):
        render = render_with(folders[family], max_pixels)
        return Dataset([Source(write_rows(file, [row]), columns or {})], render, SampleSettings(**rules))[0]

    return read


def ids_of(datum):
    return [*datum.model_inputs["input_ids"], datum.loss_fn_inputs["target_tokens"][-1]]


def trained(datum, processor):
    return processor.tokenizer.decode(datum.loss_fn_inputs["target_tokens"][datum.loss_fn_inputs["weights"] > 0])


def assert_as_processor(datum, processor, turns, images, **settings):
    prompt = processor.apply_chat_template(chat(*turns)["messages"], tokenize=False)
    expected = processor(text=prompt, images=images or None, add_special_tokens=False, return_tensors="np", **settings)
    assert ids_of(datum) == expected["input_ids"][0].tolist()
    assert datum.model_inputs.keys() == expected.keys() & {
        "input_ids",
        "pixel_values",
        "image_grid_thw",
        "image_position_ids",
    }
    for name in datum.model_inputs.keys() - {"input_ids"}:
        wanted = expected[name][0] if expected[name].ndim == 5 else expected[name]
        np.testing.assert_array_equal(datum.model_inputs[name], wanted, strict=True)
    assert np.all(expected.get("pixel_attention_mask", 1))


URI = "data:image/png;base64," + base64.b64encode(encoded(TALL)).decode()
BOTH, MARKED = {"images": ["wide.png", "tall.png"]}, "<image>or<image>?"
FORMS = {
    "OpenAI": chat(
        [{"type": "image_url", "image_url": {"url": x}} if x[3:] else text(x) for x in ("wide.png", "or", URI, "?")],
        "A",
    ),
    "transformers": chat([PART | {"path": "wide.png"}, text("or"), PART | {"image": "tall.png"}, text("?")], "A"),
    "bare parts": chat([PART, text("or"), PART | {"text": None}, text("?")], "A") | BOTH,
    "indexed": chat([PART | {"index": 1}, text("or"), PART | {"index": 0}, text("?")], "A")
    | {"images": ["tall.png", "wide.png"]},
    "part and marker": chat([PART | {"url": "wide.png"}, text("or<image>?")], "A") | {"image": "tall.png"},
    "LLaVA": {"conversations": [{"from": "human", "value": MARKED}, {"from": "gpt", "value": "A"}]} | BOTH,
    "a list as text": {"prompt": MARKED, "completion": "A", "image": str(BOTH["images"])},
}


@pytest.mark.parametrize(
    ("family", "form"),
    [(family, form) for family in FAMILIES for form in FORMS if "gemma" not in family or form == "OpenAI"],
)
def test_every_form_gives_the_processors_ids_and_pixels(read, folders, family, form):
    [datum], processor = read(FORMS[form], family).sample, reference(folders[family])
    assert_as_processor(datum, processor, [[PART, text("or"), PART, text("?")], [text("A")]], [WIDE, TALL])
    assert trained(datum, processor) == "A<|end|>"


@EACH_FAMILY
def test_text_rows_questions_without_markers_and_pairs(read, folders, family):
    processor, question = reference(folders[family]), [PART, text("?")]
    assert_as_processor(*read(chat("?", "A"), family).sample, processor, [[text("?")], [text("A")]], [])
    [datum] = read({"question": "?", "answer": "A", "photo": "wide.png"}, family, columns={"images": "photo"}).sample
    assert_as_processor(datum, processor, [question, [text("A")]], [WIDE])
    pair = read({"prompt": "?", "chosen": "A", "rejected": "B", "images": ["tall.png"]}, family).sample
    for datum, reply in zip(pair, "AB", strict=True):
        assert_as_processor(datum, processor, [question, [text(reply)]], [TALL])


def test_parquet_holds_its_images(folders, file):
    images = [{"bytes": encoded(WIDE), "path": "gone.png"}, {"bytes": None, "path": "tall.png"}]
    pq.write_table(pa.Table.from_pylist([asking(*images), asking()]), file)
    rows, processor = (
        Dataset([Source(file)], render_with(folders["qwen3_vl"]), SampleSettings()),
        reference(folders["qwen3_vl"]),
    )
    assert_as_processor(*rows[0].sample, processor, [[PART, PART, text("?")], "A"], [WIDE, TALL])
    assert_as_processor(*rows[1].sample, processor, ["?", "A"], [])


@pytest.mark.parametrize(
    ("family", "max_pixels", "settings"),
    [
        ("idefics3", None, {"size": {"longest_edge": 60}}),
        ("idefics3", 59**2, {"size": {"longest_edge": 48}}),
        ("idefics3", 1, {"size": {"longest_edge": 24}}),
        ("qwen3_vl", 10**9, {"size": {"shortest_edge": 256, "longest_edge": 4096}}),
        ("qwen3_vl", 200, {"size": {"shortest_edge": 200, "longest_edge": 200}}),
        ("gemma4", 10**9, {"max_soft_tokens": 140}),
        ("gemma4", 140 * 6**2 - 1, {"max_soft_tokens": 70}),
    ],
)
def test_any_size_is_scaled_to_the_budget_as_the_processor_scales_it(read, folders, file, family, max_pixels, settings):
    images = [noise(*sides) for sides in [(1, 1), (2, 90), *np.random.default_rng(0).integers(3, 130, (20, 2))]]
    for number, image in enumerate(images):
        image.save(file.parent / f"{number}.png")
    [datum] = read(asking(*(f"{n}.png" for n in range(len(images)))), family, max_pixels, max_length=9999).sample
    turns = [[PART] * len(images) + [text("?")], [text("A")]]
    assert_as_processor(datum, reference(folders[family]), turns, images, **settings)


def test_grey_palette_16_bit_alpha_and_rotation():
    grey, exif = np.array([[0, 100, 255]], np.uint8), Image.Exif()
    exif[0x0112] = 6  # Shown a quarter turn clockwise.
    palette = Image.fromarray(np.array([[0, 1, 2]], np.uint8))
    palette.putpalette([0, 0, 0, 100, 100, 100, 9, 9, 9])
    alpha = np.array([[[0, 255], [0, 155], [7, 0]]], np.uint8)
    for content, expected in [
        (encoded(Image.fromarray(grey)), grey),
        (encoded(Image.fromarray(grey.astype(np.uint16) * 257)), grey),
        (encoded(palette, transparency=2), grey),
        (encoded(Image.fromarray(alpha)), grey),
        (encoded(Image.fromarray(alpha).convert("RGBA")), grey),
        *((encoded(Image.fromarray(grey), kind, exif=exif), grey.T) for kind in ("PNG", "TIFF")),
    ]:
        np.testing.assert_array_equal(ImageFile("", content).load(), np.dstack([expected] * 3), strict=True)
        assert ImageFile("", content).measure()[:2] == expected.shape[::-1]
    photo, turned = (ImageFile("", encoded(WIDE, "JPEG", **settings)) for settings in ({}, {"exif": exif}))
    np.testing.assert_array_equal(turned.load(), np.rot90(photo.load(), -1))
    assert (photo.measure()[:2], turned.measure()[:2]) == ((50, 20), (20, 50))


@EACH_FAMILY
def test_no_length_cuts_an_image_and_none_of_its_tokens_is_a_target(read, folders, family):
    row = chat("<image>?", "A<image><image>B") | {"images": ["wide.png", "tall.png", "wide.png"]}
    [whole], _, [images] = read(row, family, 600)
    assert trained(whole, reference(folders[family])) == "AB<|end|>"
    accepted, seen = jengine.load_model(folders[family], pretrained=False).architecture.media, set()
    for limit in range(2, len(ids_of(whole)) + 1):
        sample, notes, _ = read(row, family, 600, max_length=limit)
        if sample is None:
            assert limit < images[1].span.start and "data.max_pixels" in notes[0].cause
            continue
        ids, inputs = ids_of(sample[0]), sample[0].model_inputs
        assert ids == ids_of(whole)[: len(ids)] and len(ids) <= limit
        assert not any(len(ids) - 1 in image.span for image in images)
        assert len(accepted.read(inputs["input_ids"], inputs).places) == ids.count(IMAGE)
        seen.add(ids.count(IMAGE))
    assert sorted(seen) == np.cumsum([image.placeholders for image in images]).tolist()[::2]


def with_size(width, height):
    """A PNG that has only its header right, so that decoding it would fail."""
    content, header = encoded(WIDE), b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"", "not an image"),
        (b"<html>", "not an image"),
        (encoded(WIDE)[:-200], "truncated"),
        (encoded(WIDE, "JPEG")[:-200], "truncated"),
        (with_size(8193, 8192), "8193 x 8192 is over the limit of 67,108,864 pixels"),
        (with_size(10**6, 10**6), "over the limit of 67,108,864 pixels"),
        (encoded(noise(402, 2)), "cannot take 402 x 2"),
        (encoded(Image.new("F", (9, 9)), "TIFF"), "no fixed range"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_named_with_its_line_before_training(folders, file, content, cause):
    if content is not None:
        (file.parent / "bad").write_bytes(content)
    render = render_with(folders["qwen3_vl"])
    write_rows(file, [asking("wide.png"), asking("tall.png", "bad")])
    with pytest.raises(DatumError, match=re.escape(f"{file}, line 2: image 2 ({file.parent}/bad): ") + f".*{cause}"):
        data_support.load(file, render)
    assert list(data_support.load(file, render, skip_broken=True)) == [1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (asking("wide.png") | BOTH, r"1 <image> marker.* 2 image.*tall.png"),
        (asking("a", "b", images=["wide.png"]), "2 <image> marker.* 1 image"),
        (chat("?", "A") | BOTH, "0 <image> marker.* 2 image"),
        (chat("<image>", "A"), "1 <image> marker.* 0 image"),
        (chat([PART | {"index": 1}] * 2, "A") | BOTH, "index each"),
        (chat("<|image_pad|>", "A"), r"holds <\|image_pad\|>"),
        (chat("<image><|image_pad|>", "A") | {"image": "wide.png"}, r"holds <\|image_pad\|>"),
        ({"text": "a <|video_pad|>"}, r"holds <\|video_pad\|>"),
        ({"input_ids": [1, IMAGE, 2]}, r"holds <\|image_pad\|>"),
        ({"text": "<image>", "image": "wide.png"}, "images need a chat"),
        (asking("https://example.invalid/a.png"), "a.png.*never fetched"),
        (asking("data:image/png,abc"), "base64"),
        (asking(7), "expected a path"),
        (chat([{"type": "video", "video": "a.mp4"}], "A"), "video and audio are not supported"),
        (chat([{"type": "input_audio"}], "A"), "video and audio are not supported"),
        (chat("<video>", "A") | {"videos": ["a.mp4"]}, "video and audio are not supported"),
    ],
)
def test_a_row_that_does_not_match_its_images_is_refused(read, row, cause):
    with pytest.raises(DatumError, match=f"rows.jsonl, line 1: .*{cause}"):
        read(row)


def test_a_text_model_refuses_images_and_keeps_the_marker_as_text(tiny_folder, file):
    render = data_support.renderer_of(tiny_folder)
    for row in (asking("wide.png"), FORMS["OpenAI"]):
        with pytest.raises(DatumError, match="line 1: this model takes no images"):
            data_support.load(write_rows(file, [row]), render)
    assert data_support.texts(write_rows(file, [chat("<image>", "A")]), render) == [
        data_support.exchange("<image>", "A")
    ]


@pytest.fixture
def make_loader(folders, file):
    def make(*settings):
        config = load_config({"model.name": "m", "train.batch_size": 2}, [f"data.train={file}", *settings])
        return DataLoader(config, render_with(folders["qwen3_vl"]), 280, Group((0,), 0))

    return make


@pytest.mark.parametrize("large", [False, True])
def test_a_loader_holds_no_pixels_and_knows_its_images(make_loader, file, monkeypatch, large):
    monkeypatch.setattr(preflight, "RENDER_ALL", (0, 0) if large else preflight.RENDER_ALL)
    write_rows(file, [asking("wide.png"), asking(), asking("tall.png", "wide.png")])
    loader = make_loader(f"data.eval={file}", "data.skip_broken=true")

    def counts(calls):
        return [[len(x.model_inputs.get("image_grid_thw", ())) for [x] in call] for call in calls]

    assert counts([loader.checked, [loader.complete(2)]]) == [[0, 0, 0], [2]]
    assert counts(loader.held_out.batches(0)) == [[1, 0], [2]]
    steps = counts(loader.batches(1, 4))
    assert sorted(steps[0] + steps[1]) == [0, 1, 2] and counts(make_loader().batches(3, 4)) == steps[2:]
    assert make_loader().identity == loader.identity
    WIDE.rotate(180).save(file.parent / "wide.png")
    assert make_loader().identity != loader.identity
    (file.parent / "tall.png").unlink()
    # The step of that row alone gets a Datum without weight or images.
    assert counts(loader.held_out.batches(0)) == [[1, 0], [0]]
    with pytest.raises(DatumError, match="line 3: image 1 .*tall.png"):
        make_loader()


def test_data_without_any_image_gets_a_warning(make_loader, file, caplog):
    write_rows(file, [{"question": "?", "answer": "A", "photo": "wide.png"}])
    make_loader()
    assert "data.columns.images" in caplog.text


def test_inspect_shows_the_tokens_of_each_image(folders, file, capsys):
    command = ["inspect", str(write_rows(file, [FORMS["LLaVA"]])), "--model", str(folders["qwen3_vl"])]
    assert main(command) == 0
    shown = capsys.readouterr().out  # A token for each 8 x 8 pixels of 48 x 16 and 16 x 40.
    assert "wide.png): 50 x 20, 12 tokens" in shown and "tall.png): 17 x 40, 10 tokens" in shown
    assert "[image 1]or[image 2]?" in shown and "tokens per image: least 10" in shown
    assert main([*command, "--json", "--max-pixels", "256"]) == 0
    line = json.loads(capsys.readouterr().out)
    assert line["image_tokens"] == [3, 3] and line["input_ids"].count(IMAGE) == 6


def test_a_run_counts_image_tokens_and_exports_its_processor(folders, file, tmp_path):
    source, run = folders["idefics3"], tmp_path / "run"
    (tmp_path / "t.jinja").write_text(template := "Look. " + reference(source).chat_template)
    config = {
        "model": {"name": source, "pretrained": False, "freeze": ["vision_model"]},
        "data": {"train": write_rows(file, [FORMS["LLaVA"], asking()]), "max_pixels": 1},
        "data.chat_template": tmp_path / "t.jinja",
        "optimizer.learning_rate_scales": {"connector.modality_projection": 2},
        "output_dir": run,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jengine.recipes.setup.make_mesh", lambda **_: make_mesh())
        jengine.train(config)
        with pytest.raises(ConfigError, match=r"model.freeze was \['vision_model'\] and is now \[\]"):
            jengine.train(config | {"model.freeze": []})
    assert json.loads((run / "metrics.jsonl").read_text())["step_consumed_img_tokens"] == 2 * 9
    assert main(["export", str(run), str(tmp_path / "later")]) == 0
    for folder in (run / "model", tmp_path / "later"):
        processor = transformers.AutoProcessor.from_pretrained(folder)
        assert (processor.chat_template, processor.image_seq_len) == (template, 9)
        assert processor.image_processor.to_dict() == reference(source).image_processor.to_dict()
        assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [258, 257]


@pytest.mark.slow
@pytest.mark.parametrize(("max_pixels", "edge"), [(None, 2048), (512**2, 512)])
def test_the_real_smolvlm_processor(file, max_pixels, edge):
    folder = locate("HuggingFaceTB/SmolVLM-256M-Instruct")
    rows = Dataset([Source(write_rows(file, [FORMS["LLaVA"]]))], renderer_of(folder, max_pixels), SampleSettings())
    [datum], turns = rows[0].sample, [[PART, text("or"), PART, text("?")], [text("A")]]
    assert_as_processor(datum, reference(folder), turns, [WIDE, TALL], size={"longest_edge": edge})
    assert trained(datum, reference(folder)) == " A<end_of_utterance>"


@EACH_FAMILY
def test_several_processes_know_a_rows_image_tokens_before_one_makes_its_pixels(folders, file, family, monkeypatch):
    write_rows(file, [asking("wide.png"), asking(), asking("tall.png", "wide.png")])
    config = load_config({"model.name": "m", "data.train": file})
    accepted = jengine.load_model(folders[family], pretrained=False).architecture.accepted
    render, loaded, load = render_with(folders[family]), [], ImageFile.load
    monkeypatch.setattr(ImageFile, "load", lambda self: loaded.append(self) or load(self))

    def first_batch(group):
        return next(DataLoader(config, render, accepted.vocab_size, group).batches(1, 1))

    _, batch = on_processes(2, first_batch)
    assert not loaded
    found = read_samples(batch, [0, 1, 2], checked_example(batch, accepted), accepted)
    assert len(loaded) == 3
    assert fingerprint(list(found.values())) == fingerprint(
        check_datums([x for [x] in first_batch(Group((0,), 0))], accepted)
    )
    with pytest.raises(DatumError, match="expected 0 image tokens, as in image_tokens"):
        read_samples(dataclasses.replace(batch, image_tokens=None), [0, 1, 2], found[0], accepted)
