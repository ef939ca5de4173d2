"""Save and restore a TrainState with Orbax, in the logical view, so that it opens on any mesh.

A folder holds `jengine.json` and the arrays folder that it names. Replacing that file commits a save, so the last
good state survives a failure at any moment.
"""

import contextlib
import dataclasses
import logging
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jengine.engine.engine import Engine
from jengine.engine.lifecycle import AccumulationStatus
from jengine.engine.state import Base, Snapshot, TrainState
from jengine.errors import CheckpointError
from jengine.io import arrays, background, left_out, saved_model, visibility
from jengine.io.background import Saving
from jengine.io.buckets import BucketPath
from jengine.io.folders import (
    files_in,
    hand_over,
    local_side,
    move,
    remove_partial,
    remove_tree,
    staging,
    sync,
    write_once,
    writing,
)
from jengine.io.locations import Given, Location, location
from jengine.io.manifest import ARRAYS, MANIFEST, Checkpoint, describe_files, write_manifest
from jengine.io.user_state import decode, encode
from jengine.parallel.group import Group

logger = logging.getLogger(__name__)


def save_checkpoint(
    folder: Given,
    engine: Engine,
    state: TrainState,
    *,
    user_state: Any = None,
    wait: bool = True,
    weights_only: bool = False,
) -> Saving:
    """Save the weights, the optimizer's state, the step and any accumulated gradients. Every process must call it.

    Args:
        folder: A path, or a gs:// or s3:// URL. A checkpoint there is replaced once the new one is whole.
        engine: The engine that made `state`.
        state: What to save.
        user_state: Small state of your own, for `load_user_state`.
        wait: False returns once the state is in host memory, and writes the files while training goes on.
        weights_only: Leave out the optimizer's state and the gradients. It is then loaded with `weights_only` too.

    Returns:
        A future. Its `result()` waits for the files, and raises if the save failed.
    """
    if weights_only:
        engine.codec.check(state)
        state = dataclasses.replace(state, opt_state=None, status=AccumulationStatus.empty())
    saving = start_save(location(folder).resolve(), engine, state, user_state)
    if wait:
        saving.result()
    else:  # In case nobody asks.
        saving.add_done_callback(background.log_failure)
    return saving


def start_save(
    folder: Location,
    engine: Engine,
    state: TrainState,
    user_state: Any,
    *,
    run: Mapping[str, Any] | None = None,
    chat_template: str | None = None,
    then: Callable[[], None] = lambda: None,
    ends_in: Location | None = None,
) -> Saving:
    """`run` is the training loop's record.

    `then` runs on the first process, once the save is committed. It may move the checkpoint to `ends_in`.
    """
    engine.codec.check(state)
    group = _whole_job(engine).on_lane("save")
    background.wait()
    notes = group.together(lambda: {"user_state": encode(user_state), "run": run} | saved_model.notes(engine.model))
    items = {item: flat for item, tree in engine.codec.to_items(state).items() if (flat := arrays.flatten(tree))}
    notes["contents"] = {item: arrays.describe(flat) for item, flat in items.items()}
    notes["arrays"] = name = group.on_first(lambda: f"arrays-{uuid.uuid4().hex}")
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(staging(folder, group))
        # A bucket cannot rename them. They mean nothing until a manifest names them, and the next save removes strays.
        home = (folder if isinstance(folder, BucketPath) else scratch) / name
        writer = arrays.Writer(home, items)
        made = write_once(folder, group, writer.prepare)
        group.together(lambda: visibility.wait_for([home / x for x in made], folder))
        group.together(writing(folder)(writer.start))
        staged = stack.pop_all()

    def complete() -> list[str]:
        writer.finish()
        with local_side(home) as local:
            saved_model.write_files(local / saved_model.FOLDER, engine.model, chat_template)
            left_out.save(local / left_out.FOLDER, engine.model)
            sync(*local.rglob("*"), local)
            hand_over(local, home)
        return files_in(home)

    def finish() -> None:
        with staged:
            group.together(writing(folder)(writer.wait))
            # Orbax would merge whatever shares the first process happens to see.
            shares = [home / x for share in group.gather(writer.shares) for x in share]
            group.on_first(lambda: visibility.wait_for(shares, folder))
            files = describe_files(home, write_once(folder, group, complete), group)
            write_once(folder, group, lambda: _commit(scratch, folder, notes | {"files": files}))
        write_once(folder, group, then)
        visibility.catch_up(ends_in or folder, group, lambda: [MANIFEST, name])

    return background.start(finish)


def _commit(scratch: Location, folder: Location, manifest: dict[str, Any]) -> None:
    name = manifest["arrays"]
    for file, found in manifest["files"].items():
        if not found[0].isdigit():
            raise OSError(f"reading {file} back gave {found}")
    write_manifest(scratch / MANIFEST, manifest)
    for entry in (MANIFEST,) if isinstance(folder, BucketPath) else (name, MANIFEST):
        move(scratch / entry, folder / entry)
        sync(folder)
    for old in folder.glob("arrays-*"):
        if ARRAYS.fullmatch(old.name) and old.name != name:
            remove_tree(old)
    remove_partial(folder)


def _whole_job(engine: Engine) -> Group:
    """Orbax gives each process of the job a share of the work."""
    if len(engine.runtime.group.members) != jax.process_count():
        raise CheckpointError("a checkpoint needs a mesh with devices of every process; export_model does not")
    return engine.runtime.group


def load_checkpoint(
    folder: Given, engine: Engine, *, weights_only: bool = False, base: Base | None = None
) -> TrainState:
    """Read a checkpoint, whatever mesh saved it. Every process must call it.

    Args:
        folder: A checkpoint, or a run's folder for its latest.
        engine: Gives the mesh. One without an optimizer leaves the optimizer's state unread.
        weights_only: Start afresh from the saved weights: at step 0, with a new optimizer state and no gradients.
        base: Another state's `engine.base`, to share in place of a second copy.

    Returns:
        The state, on the engine's mesh.

    Raises:
        CheckpointError: If the checkpoint is missing or damaged, or does not fit the engine.
    """
    group = _whole_job(engine)
    background.wait()
    checkpoint = group.together(lambda: Checkpoint.find(folder))
    wanted = _wanted(checkpoint, engine, weights_only)
    if change := _quantize_change(checkpoint, engine):
        logger.warning("%s; the adapter now runs on the base in that form", change)
    checkpoint.verify(group, [item for item, tree in wanted.items() if tree is not None])
    return restore(checkpoint, engine, weights_only=weights_only, base=base)


def load_snapshot(folder: Given, engine: Engine) -> Snapshot:
    """A checkpoint's weights as `engine.snapshot` gives them, without making a state. Every process must call it.

    Args:
        folder: A checkpoint, or a run's folder for its latest.
        engine: Gives the model and the mesh.
    """
    group = _whole_job(engine)
    background.wait()
    checkpoint = group.together(lambda: Checkpoint.find(folder))
    # FP8's scales come too, since nothing would move them from their first values.
    derived = engine.codec.abstract_items()["derived"]
    wanted = {"weights": _wanted(checkpoint, engine, weights_only=True)["weights"], "derived": derived}
    if derived:
        _compare(checkpoint, "derived", checkpoint.contents.get("derived", {}), arrays.describe(derived))
    checkpoint.verify(group, wanted)
    return engine.codec.snapshot_from(group.together(lambda: _read_items(checkpoint, wanted)))


def load_user_state(folder: Given) -> Any:
    """The `user_state` that a checkpoint was saved with. Arrays come back in NumPy."""
    background.wait()
    return decode(Checkpoint.find(folder).manifest["user_state"])


def restore(
    checkpoint: Checkpoint, engine: Engine, *, weights_only: bool = False, base: Base | None = None
) -> TrainState:
    """From a checkpoint that has been verified."""
    wanted = _wanted(checkpoint, engine, weights_only)
    items = engine.runtime.group.together(lambda: _read_items(checkpoint, wanted))
    return engine.codec.from_items(items, base)


def _wanted(checkpoint: Checkpoint, engine: Engine, weights_only: bool) -> dict[str, Any]:
    """The shapes and shardings of what to read. A checkpoint that does not have them is refused."""
    wanted = engine.codec.abstract_items()
    unread = set()
    # FP8 may come, go or change its recipe. Its scales then start afresh.
    if weights_only or checkpoint.contents.get("derived") != arrays.describe(wanted["derived"]):
        unread |= {"derived", "maxima"}
    if weights_only:
        unread |= {"step", "optimizer"}
    if weights_only or "window" not in checkpoint.contents:
        unread |= {"window", "auxiliary", "maxima"}
    if "auxiliary" not in checkpoint.contents:
        unread.add("auxiliary")
    if "base" not in checkpoint.contents and engine.model.source is not None:
        unread.add("base")
    wanted = {item: tree for item, tree in wanted.items() if item not in unread}
    if bool(checkpoint.manifest["lora"]) != (engine.model.lora is not None):
        raise CheckpointError(
            f"{checkpoint.folder} does not fit this engine, as only one of them has LoRA; "
            "export it, and load that model"
        )
    # A random base is saved in its form, so it cannot be read in another.
    if (change := _quantize_change(checkpoint, engine)) and (not weights_only or "base" in checkpoint.contents):
        way_out = "" if "base" in checkpoint.contents else ", or start a new run from its weights alone"
        raise CheckpointError(f"{change}; load the model as it was saved{way_out}")
    if jax.tree.leaves(wanted.get("optimizer")) and "optimizer" not in checkpoint.contents:
        raise CheckpointError(f"{checkpoint.folder} holds no optimizer state; load it with weights_only=True")
    _compare(checkpoint, "lora", checkpoint.manifest["lora"], saved_model.relied_on(engine.model))
    for item, tree in wanted.items():
        if tree is not None:
            _compare(checkpoint, item, checkpoint.contents.get(item, {}), arrays.describe(arrays.flatten(tree)))
    return wanted


def _quantize_change(checkpoint: Checkpoint, engine: Engine) -> str | None:
    saved, now = checkpoint.manifest["model"].get("quantize"), engine.model.quantize
    return (
        None if saved == now else f"{checkpoint.folder} was saved with quantize={saved!r}, and this model has {now!r}"
    )


def _compare(checkpoint: Checkpoint, item: str, saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for name in sorted(saved.keys() | wanted.keys()):
        if saved.get(name) != wanted.get(name):
            raise CheckpointError(
                f"{checkpoint.folder} does not fit this engine: {item} {name!r}: "
                f"expected {wanted.get(name, 'nothing')}, got {saved.get(name, 'nothing')}"
            )


def _read_items(checkpoint: Checkpoint, wanted: Mapping[str, Any]) -> dict[str, Any]:
    return {
        item: arrays.unflatten(like, arrays.read(checkpoint.path(item), arrays.flatten(like)))
        for item, like in wanted.items()
    }
