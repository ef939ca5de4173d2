"""One of two processes, with two CPU devices each. Run by test_processes.py, which checks what it writes."""

import concurrent.futures
import dataclasses
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import jengine
from jengine.parallel.group import gathered, place
from mixed import mixed_datums, mixed_loss

# The first axis of each crosses the processes.
MESHES = {"pipeline": {"pipeline": 2, "data": 2}, "context": {"context": 4}, "data": {"data": 2, "context": 2}}
# These only collate.
WITH_TENSOR = {"tensor": {"tensor": 4}, "data and tensor": {"data": 2, "tensor": 2}}
# Of each process.
PROMPTS = [[[1, 2, 3], [4] * 40], [[4] * 40, [5], [6, 7]]]
SAMPLING = {"max_tokens": 9, "stop_tokens": [], "key": 3, "batch_size": 4}


def calls():
    """For each call, the Datums of each process."""
    return [
        (mixed_datums(0, [7, 13, 5, 40, 22]), []),
        ([], mixed_datums(1, [9])),
        (mixed_datums(2, [1, 2, 3]), mixed_datums(3, [48, 47, 33, 41])),
    ]


def error_of(function, *args):
    try:
        function(*args)
    except jengine.JengineError as error:
        return f"{type(error).__name__}: {error}"


def run_calls(engine, own):
    state = engine.begin_accumulation(engine.init(), [call[own] for call in calls()])
    results = []
    for call in calls():
        state, result = engine.forward_backward(state, call[own], mixed_loss)
        results.append(result)
    # The processes read different numbers of results, which would hang if reading were collective.
    outputs = [result.outputs if call[own] else [] for result, call in zip(results, calls(), strict=True)]
    return state, {"outputs": outputs, "losses": [float(x.loss) for x in results], "gradients": engine.gradients(state)}


def read_alone(engine, datums, own, image_tokens=None):
    """The Datums that this process reads if all share them, and those that it would be sent. The Batches are equal."""
    asked, lengths = [], [len(x.model_inputs["input_ids"]) for x in datums]

    def read(indices):
        asked.extend(indices)
        return [datums[index] for index in indices]

    shared = engine.collate(jengine.SharedDatums(lengths, read, datums[-1], image_tokens))
    sent = engine.collate(datums if own else [])
    shared = dataclasses.replace(shared, fingerprint=sent.fingerprint, datum_counts=sent.datum_counts)
    for x, y in zip(jax.tree.leaves(shared), jax.tree.leaves(sent), strict=True):
        np.testing.assert_equal(*([np.asarray(shard.data) for shard in z.addressable_shards] for z in (x, y)))
    held = np.unique([shard.data for shard in sent.tokens.datum.addressable_shards])
    return asked, held[held >= 0].tolist()


def misuse(engine, state, own):
    good = jengine.Datum.from_tokens([1, 2, 3])
    cases = {
        "id": ([good], [good, jengine.Datum.from_tokens([1, 999, 2])]),
        "length": ([jengine.Datum.from_tokens([1] * 60)], []),
        "keys": ([good], mixed_datums(0, [4])),
        "type": ([good], None),
        "none": ([], []),
        "plan": ([good], []),
    }
    return {name: error_of(engine.forward_backward, state, case[own]) for name, case in cases.items()}


def extras(engine, state, own, folder):
    found = {"errors": misuse(engine, state, own)}
    # One value fits two layouts of a one-token Datum, and a message may be large.
    inputs = {"target_tokens": [3] * (1 + own), "weights": [1] * (1 + own), "reward": [0.5], "big": np.ones(2**21)}
    datum = jengine.Datum({"input_ids": [2] * (1 + own)}, inputs, {"big": jengine.Layout.REPLICATED})
    found["shapes"] = jax.tree.map(np.shape, engine.collate([datum]).token_inputs)

    jengine.save_checkpoint(folder / "checkpoint", engine, state)
    state = jengine.load_checkpoint(folder / "checkpoint", engine)
    (folder / "file").touch()
    found["errors"]["folder"] = error_of(jengine.export_model, folder / "file", engine, state)

    def step(state, batch):
        state, _ = engine.optim_step(state)
        return state, engine.forward(state, batch, mixed_loss)

    # A prefetch thread collates while the main thread does too.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        prefetched = pool.submit(engine.collate, calls()[2][own])
        first = engine.collate(calls()[0][own])
        batch = engine.collate(calls()[2][own], like=first)
        assert jax.tree.map(np.shape, prefetched.result()) == jax.tree.map(np.shape, batch)
    state, result = jax.jit(step, compiler_options=engine.compiler_options)(state, prefetched.result())
    found["stepped"] = batch.restore(result)
    jengine.export_model(folder / "model", engine, state)
    return found


def gathered_in_pieces():
    """Three of a shard's rows at a time, which leaves a remainder, or one where even that is too much."""
    mesh, whole = jax.sharding.Mesh(np.array(jax.devices()), "all"), np.arange(32 * 8, dtype=np.float32).reshape(32, 8)
    shardings = [jax.NamedSharding(mesh, spec) for spec in (jax.P("all"), jax.P(None, "all"))]
    return [gathered(place(whole, x), at_most) for x in shardings for at_most in (3 * 32 * mesh.size, 1)]


def main(model_folder, folder):
    jengine.initialize_distributed()
    own, model, found = jax.process_index(), jengine.load_model(model_folder), {}
    datums = [x for call in calls() for part in call for x in part]
    for axis, sizes in MESHES.items():
        engine = jengine.Engine(model, optax.sgd(0.1), mesh=jengine.make_mesh(**sizes), microbatch_tokens=48)
        state, found[axis] = run_calls(engine, own)
        found[axis]["read"] = read_alone(engine, datums, own)
        found[axis]["sampled"] = jengine.sample(engine, state, PROMPTS[own], **SAMPLING)
    with jengine.Sampler(engine, state) as sampler:
        found["different requests"] = error_of(sampler.generate, [jengine.Request([own])])
    for name, sizes in WITH_TENSOR.items():
        other = jengine.Engine(model, mesh=jengine.make_mesh(**sizes), microbatch_tokens=48)
        found[name] = {"read": read_alone(other, datums, own)}
    found |= extras(engine, state, own, folder)
    found["gathered"] = gathered_in_pieces()
    if own == 1:  # A mesh of one process needs nothing of the other.
        engine = jengine.Engine(model, mesh=jengine.make_mesh(devices=jax.local_devices()[:1]))
        found["alone"] = engine.weights(engine.init())
        found["refusal"] = error_of(jengine.load_checkpoint, folder / "checkpoint", engine)
    (folder / f"{own}.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
