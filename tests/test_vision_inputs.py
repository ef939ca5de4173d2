"""Images on the host: their checks, positions and packing, and the families' configs."""

import jax
import numpy as np
import pytest

import jengine
from jengine.batching.collate import collate
from jengine.batching.packing import Patching, pack
from jengine.batching.samples import check_datums, fingerprint
from jengine.batching.shapes import Planner
from jengine.cli.workloads import QWEN3_VL_2B, WORKLOADS
from support import make_engine, write_config
from vision_support import IMAGE, TINY_IDEFICS3, TINY_QWEN3_VL, VIDEO, idefics_datum, qwen_datum, with_model_inputs

pytestmark = pytest.mark.quick
QWEN, TILED = qwen_datum(0, 2, (4, 6), (2, 4)), idefics_datum(0, 2, 2)
IDS, PIXELS, TILES = (
    QWEN.model_inputs["input_ids"],
    QWEN.model_inputs["pixel_values"],
    TILED.model_inputs["pixel_values"],
)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(config, **overrides):
        return jengine.load_model(
            write_config(tmp_path_factory.mktemp("config"), config), pretrained=False, **overrides
        )

    return load


@pytest.fixture(scope="module")
def qwen(load):
    return load(TINY_QWEN3_VL).architecture


@pytest.fixture(scope="module")
def idefics(load):
    return load(TINY_IDEFICS3).architecture


def on_host(architecture, datums, budget=64, like=None):
    planner = Planner(1, True, budget, 256, None, media=architecture.media)
    return collate(check_datums(datums, architecture.accepted), planner, like)


def changed(x, place, value):
    x = x.copy()
    x[place] = value
    return x


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": changed(IDS, 2, 1)}, "expected 8 image placeholders .id 262. for the 2 image.*got 7"),
        ({"input_ids": changed(IDS, 0, IMAGE)}, "expected 8 image placeholders.*got 9"),
        ({"pixel_values": None, "image_grid_thw": None}, "expected 0 image placeholders.*got 8"),
        ({"image_grid_thw": [(1, 2, 4), (1, 4, 6)]}, "position 4: expected 6 image placeholders in a row"),
        ({"image_grid_thw": None}, "both of 'pixel_values' and 'image_grid_thw'"),
        ({"image_grid_thw": [1, 4, 8]}, r"expected integers of shape \(images, 3\)"),
        ({"image_grid_thw": [(1, 3, 8), (1, 2, 4)]}, "positive multiples of 2, got 3"),
        ({"image_grid_thw": [(1, -4, -6), (1, 2, 4)]}, "positive multiples of 2, got -4"),
        ({"image_grid_thw": [(1, 2**30, 2**30)]}, "pixel_values: expected floats of shape"),
        ({"image_grid_thw": [(2, 2, 6), (1, 2, 4)]}, "video is not supported"),
        ({"pixel_values_videos": PIXELS}, "video is not supported"),
        ({"input_ids": changed(IDS, 0, VIDEO)}, "video is not supported"),
        ({"pixel_values": PIXELS[None]}, r"shape \(32, 96\).*without the batch axis"),
        ({"pixel_values": PIXELS.astype(np.uint8)}, "expected floats.*got uint8"),
        ({"pixel_values": changed(PIXELS, (5, 3), np.nan)}, "position 5: expected a finite number"),
        ({"pixel_values": "cat.png"}, "expected a rectangular array"),
    ],
)
def test_images_that_do_not_fit_their_placeholders_name_the_datum(qwen, inputs, message):
    with pytest.raises(jengine.DatumError, match=f"Datum 1: .*{message}"):
        check_datums([QWEN, with_model_inputs(QWEN, **inputs)], qwen.accepted)


def test_a_missing_and_a_spare_placeholder_do_not_cancel_across_datums(qwen):
    datums = [with_model_inputs(QWEN, input_ids=changed(IDS, *change)) for change in ((2, 1), (1, IMAGE))]
    with pytest.raises(jengine.DatumError, match="Datum 0"):
        check_datums(datums, qwen.accepted)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"pixel_values": TILES[:1], "pixel_attention_mask": None}, "expected 9 image placeholders.*got 18"),
        ({"pixel_values": TILES[None]}, r"shape \(tiles, 3, side, side\)"),
        ({"pixel_values": TILES[..., :16]}, r"shape \(tiles, 3, side, side\)"),
        ({"pixel_values": TILES[..., :20, :20]}, "a multiple of 2 patches"),
        ({"pixel_attention_mask": changed(np.ones((2, 24, 24)), (1, 23), 0)}, "partly padding"),
    ],
)
def test_tiles_that_do_not_fit_are_refused(idefics, inputs, message):
    with pytest.raises(jengine.DatumError, match=f"Datum 0: .*{message}"):
        check_datums([with_model_inputs(TILED, **inputs)], idefics.accepted)


def test_a_text_model_refuses_images(engine):
    with pytest.raises(jengine.DatumError, match="Datum 0: model_inputs: this model takes only 'input_ids'"):
        engine.collate([QWEN])


def test_the_tiles_that_pad_a_processors_batch_are_dropped(idefics):
    inputs = {name: np.concatenate([x, 0 * x[:1]]) for name, x in TILED.model_inputs.items() if "pixel" in name}
    padded, plain = (on_host(idefics, [datum]) for datum in (with_model_inputs(TILED, **inputs), TILED))
    np.testing.assert_array_equal(padded.patches["pixels"], plain.patches["pixels"])


def test_positions_restart_in_each_packed_datum(qwen):
    """By hand: 2 text tokens, 2 x 3 of an image, 2 of text, 1 x 2 of an image, and 2 of text."""
    time = [0, 1, 2, 2, 2, 2, 2, 2, 5, 6, 7, 7, 9, 10]
    height = [0, 1, 2, 2, 2, 3, 3, 3, 5, 6, 7, 7, 9, 10]
    width = [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 7, 8, 9, 10]
    tokens = on_host(qwen, [QWEN, qwen_datum(1, 3), QWEN]).tokens
    positions = (tokens.positions[..., None] + tokens.position_shifts)[0, 0, :31]
    assert positions.T.tolist() == [[*axis, *axis, 0, 1, 2] for axis in (time, height, width)]


def test_other_pixels_give_another_fingerprint(qwen):
    others = [{"pixel_values": x} for x in (changed(PIXELS, (31, 95), 7.0), PIXELS[::-1], PIXELS[:, ::-1])]
    others += [{"image_grid_thw": [(1, 6, 4), (1, 2, 4)]}, {"pixel_values": PIXELS.copy()}]
    marks = [fingerprint(check_datums([with_model_inputs(QWEN, **x)], qwen.accepted)) for x in others]
    assert [mark == fingerprint(check_datums([QWEN], qwen.accepted)) for mark in marks] == [False] * 4 + [True]


def test_a_batch_of_images_for_another_pipeline_is_refused(load):
    alone, staged = (make_engine(load(TINY_QWEN3_VL), mesh={"pipeline": stages}) for stages in (1, 2))
    with pytest.raises(jengine.DatumError, match="another pipeline"):
        jax.eval_shape(alone.forward, alone._programs.abstract_state, staged.collate([QWEN]))


def test_patches_are_balanced_and_bounded():
    lengths, patches = [10] * 8, [40, 40, 40, 40, 0, 0, 0, 0]
    bins = pack(lengths, tokens=20, max_datums=20, shards=2, patching=Patching(patches, 80))
    assert [sum(patches[n] for n in members) for members in bins] == [40] * 4
    for seed in range(100):
        rng = np.random.default_rng(seed)
        lengths, patches = rng.integers(1, 50, 30), rng.integers(100, size=30) * rng.integers(2, size=30)
        bins = pack(lengths.tolist(), tokens=100, max_datums=5, shards=3, patching=Patching(patches.tolist(), 120))
        assert sorted(n for members in bins for n in members) == list(range(30)) and len(bins) % 3 == 0
        assert all(lengths[x].sum() <= 100 and patches[x].sum() <= 120 and len(x) <= 5 for x in bins)


def test_random_images_take_few_shapes(qwen):
    rng = np.random.default_rng(0)
    calls = [[qwen_datum(0, 5, 2 * rng.integers(1, 12, 2)) for _ in range(rng.integers(1, 9))] for _ in range(50)]
    assert len({on_host(qwen, datums, 256).patches["pixels"].shape for datums in calls}) <= 5


@pytest.mark.parametrize(("tiles", "padded"), [(1, 2), (3, 4), (5, 6), (13, 16), (17, 20), (34, 40)])
def test_tiles_of_1024_patches_are_padded_by_the_ladder(idefics, tiles, padded):
    planner = Planner(1, True, 8192, 8192, None, media=idefics.media)
    assert planner.arrange([8000], patches=[1024 * tiles]).shape.patches == 1024 * padded


@pytest.mark.parametrize("shards", [1, 4])
def test_a_call_fits_its_own_shape_and_no_more_microbatches_than_its_tokens_need(qwen, shards):
    planner = Planner(shards, True, 4096, 8192, None, media=qwen.media)
    for seed in range(40):
        rng = np.random.default_rng(seed)
        patches = 4 * rng.integers(100, 1600, 32) * (rng.random(32) < seed / 40)
        lengths = (patches // 4 + rng.integers(30, 2000, 32)).tolist()
        found = planner.arrange(lengths, None, patches.tolist())
        assert planner.arrange(lengths, found.shape, patches.tolist()) == found
        assert max(patches[members].sum() for members in found.bins) <= found.shape.patches
        assert len(found.bins) <= len(planner.arrange(lengths).bins)


def test_short_datums_with_images_are_not_left_to_share_one_microbatch(qwen):
    planner = Planner(1, True, 8192, 8192, None, media=qwen.media)
    found = planner.arrange([1100] * 4 + [4000] * 6, None, [4096] * 4 + [0] * 6)
    assert (len(found.bins), found.shape.patches) == (4, 8192)


def test_empty_arrays_stand_for_no_image(qwen):
    assert not on_host(qwen, [with_model_inputs(qwen_datum(0, 3), pixel_values=[], image_grid_thw=[])]).patches


@pytest.mark.parametrize("datums", [[qwen_datum(0, 3)], [QWEN]])
def test_like_refuses_an_image_that_it_has_no_room_for(qwen, datums):
    with pytest.raises(jengine.DatumError, match="a Datum has 120 patches, and the batch given as `like` holds"):
        on_host(qwen, [qwen_datum(0, 1, (10, 12))], like=on_host(qwen, datums))


def test_the_vlm_workload_has_the_size_of_qwen3_vl_2b_and_no_padding(load):
    model, rng = load(QWEN3_VL_2B), np.random.default_rng(0)
    assert sum(np.prod(spec.shape) for spec in model.architecture.tensors.values()) == pytest.approx(2.13e9, rel=0.005)
    batch = on_host(model.architecture, WORKLOADS["vlm"].datums(np.full(8, 1024), model, rng), 8192)
    assert batch.patches["pixels"].shape == (2, 1, 8192, 1536)
    # By hand: 24 layers of 12 · 1024² weights and the patches' 1536 · 1024, four projectors, and attention.
    forward = 2 * 8192 * (24 * 12 * 1024**2 + 1536 * 1024) + 2 * 2048 * 4 * 4096 * 6144 + 8 * 24 * 4 * 1024**3
    assert model.architecture.encoder_flops(model.pre_batch_info(batch)) == forward


def test_an_override_reaches_into_a_section_and_keeps_its_other_keys(load):
    model = load(TINY_QWEN3_VL, text_config={"num_hidden_layers": 1, "rope_theta": 9.0})
    assert len(model.architecture.layers) == 1 and model.architecture.width == 32
    assert model.architecture.positional.axes.tolist() == [0, 1, 2, 0, 1, 2, 0, 0]
    assert model.architecture.positional.frequencies[4] == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        (TINY_QWEN3_VL, {"num_hidden_layers": 1}, "within text_config"),
        (TINY_QWEN3_VL, {"vision_config": {"dept": 1}}, "vision_config has no key 'dept'; did you mean 'depth'"),
        (TINY_QWEN3_VL, {"vision_config": 3}, "vision_config: expected a dict"),
        (TINY_QWEN3_VL, {"vision_config": {"depth": 2}}, "deepstack_visual_indexes: expected rising layers"),
        (TINY_QWEN3_VL, {"vision_config": {"out_hidden_size": 8}}, "out_hidden_size: expected"),
        (TINY_QWEN3_VL, {"vision_config": {"num_heads": 4}}, "expected a hidden_size that"),
        (TINY_QWEN3_VL, {"vision_config": {"hidden_act": "relu"}}, "hidden_act: only"),
        (TINY_QWEN3_VL, {"text_config": {"rope_scaling": {"mrope_section": [8]}}}, "expected three integers"),
        (TINY_QWEN3_VL, {"image_token_id": 263}, "expected an id below"),
        (TINY_IDEFICS3, {"text_config": {"model_type": "gemma"}}, "only 'llama' is supported"),
        (TINY_IDEFICS3, {"scale_factor": 0}, "scale_factor: expected an integer"),
    ],
)
def test_a_config_that_the_tower_cannot_serve_is_refused(load, config, overrides, message):
    with pytest.raises(jengine.ConfigError, match=message):
        load(config, **overrides)
