"""One of two processes, of which only one has images in a call. Run by test_processes.py."""

import pickle
import sys
from pathlib import Path

import jax

import jengine
from process_worker import error_of, read_alone
from vision_support import IMAGE, TINY_QWEN3_VL, qwen_mix

# Two layers and two DeepStack features, the fewest that take a feature to the second stage.
CONFIG = TINY_QWEN3_VL | {
    "text_config": TINY_QWEN3_VL["text_config"] | {"num_hidden_layers": 2},
    "vision_config": TINY_QWEN3_VL["vision_config"] | {"depth": 2, "deepstack_visual_indexes": [0, 1]},
}
# The first axis of each crosses the processes.
MESHES = {"pipeline": {"pipeline": 2, "context": 2}, "context": {"context": 4}, "data": {"data": 2, "context": 2}}


def calls():
    """For each call, the Datums of each process."""
    datums = qwen_mix()
    pictured = [x for x in datums if "pixel_values" in x.model_inputs]
    return [([x for x in datums if x not in pictured], pictured), (pictured[:1], [])]


def main(folder, address, own):
    jengine.initialize_distributed(address, 2, own)
    model, found = jengine.load_model(folder), {}
    for axis, sizes in MESHES.items():
        engine = jengine.Engine(model, mesh=jengine.make_mesh(**sizes), microbatch_tokens=48)
        state, results = engine.init(), []
        like = engine.collate(calls()[0][own])
        for call in calls():
            state, result = engine.forward_backward(state, engine.collate(call[own], like))
            results.append(result)
        datums = qwen_mix()
        read_alone(engine, datums, own, [int((x.model_inputs["input_ids"] == IMAGE).sum()) for x in datums])
        found[axis] = {
            "gradients": engine.gradients(state),
            "outputs": [x.outputs for x in results],
            "image_tokens": [int(x.info["step_consumed_img_tokens"]) for x in results],
            "has_pixels": any(jax.device_get(x.data).any() for x in like.patches["pixels"].addressable_shards),
        }
    found["error"] = error_of(engine.collate, [jengine.Datum.from_tokens([1, IMAGE if own else 1, 2])])
    (folder / f"{own}.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
