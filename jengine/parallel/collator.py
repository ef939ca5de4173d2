"""Turn the processes' Datums into one Batch on the mesh, whichever axis crosses the processes."""

import collections
import dataclasses
import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jengine.batching.batch import Batch
from jengine.batching.collate import GlobalBatch, collate, fill, layer_forms, shape_of
from jengine.batching.media import Media
from jengine.batching.packing import Bins
from jengine.batching.samples import Accepted, Field, Sample, check_datums, check_like, fingerprint
from jengine.batching.shapes import Planner, Shape
from jengine.batching.shared import SharedDatums, checked_example, patch_counts, read_samples, sizes_fingerprint
from jengine.datum import Datum, Layout
from jengine.errors import DatumError
from jengine.parallel.group import Group, place
from jengine.parallel.mesh import BATCH_AXES, above_one

BY_SHARD = P(None, BATCH_AXES)


def batch_partitions(mesh: Mesh) -> Batch:
    by_stage = P(None, BATCH_AXES, ("pipeline", "context", *above_one(mesh, ["tensor"])))
    return Batch(BY_SHARD, BY_SHARD, P(), P(), P(), P(), P(), by_stage, BY_SHARD, P())  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Collator:
    """All processes compute the same packing from the lengths, and each fills the data shards of its own devices.

    Given lists, they exchange the lengths and send each Datum where it is needed. `SharedDatums` need neither.
    """

    mesh: Mesh
    group: Group
    planner: Planner
    accepted: Accepted

    @property
    def shardings(self) -> Batch:
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), batch_partitions(self.mesh))

    def place(self, batch: Batch) -> Batch:
        """What `on_host` gave, on the mesh. Nothing is copied to the later stages' part of the patches."""
        if self.group.alone and (self.planner.stages == 1 or not batch.patches):
            return place(batch, self.shardings)
        return jax.tree.map(
            lambda sharding, part: jax.tree.map(functools.partial(self._put, sharding), part), self.shardings, batch
        )

    def _put(self, sharding: NamedSharding, x: Any) -> jax.Array:
        if sharding.spec == P():
            return place(x, sharding)
        parts, shape = [], (len(x), self.planner.shards, *x.shape[2:])
        for device, (_, shard, *rest) in sharding.addressable_devices_indices_map(shape).items():  # type: ignore[misc]
            column = self._own_shards.index(shard.start or 0)
            part = x[:, column : column + 1, *rest]
            blank = sharding.spec != BY_SHARD and device not in self._first_stage
            with jax.core.eval_context(), jax.default_device(device):
                parts.append(jax.device_put(jnp.zeros(part.shape, part.dtype) if blank else part, device))
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)

    @functools.cached_property
    def _shard_of(self) -> dict[Any, int]:
        """The data shard of each device."""
        rows: Any = NamedSharding(self.mesh, P(BATCH_AXES)).devices_indices_map((self.planner.shards,))
        return {device: row.start or 0 for device, (row,) in rows.items()}

    @functools.cached_property
    def _own_shards(self) -> list[int]:
        if self.group.alone:
            return list(range(self.planner.shards))
        return sorted({self._shard_of[device] for device in self.mesh.local_devices})

    @functools.cached_property
    def _first_stage(self) -> set[Any]:
        return set(self.mesh.devices.take(0, self.mesh.axis_names.index("pipeline")).flat)

    def on_host(self, datums: Sequence[Datum] | SharedDatums, like: Batch | None = None) -> Batch:
        """A Batch of NumPy arrays, which hold only the data shards of this process's devices."""
        if isinstance(datums, SharedDatums):
            return self._read_own(datums, like)
        if self.group.alone:
            return collate(check_datums(datums, self.accepted), self.planner, like)
        shape = self.group.together(lambda: shape_of(like, self.planner.shards)) if like is not None else None
        global_batch = self._global_batch(datums, shape)
        arrangement = self.planner.arrange(global_batch.lengths, shape, global_batch.patches)
        global_batch = global_batch._replace(samples=self._exchange(global_batch, arrangement.bins))
        return fill(global_batch, arrangement, self.planner, like, self._own_shards)

    def _read_own(self, shared: SharedDatums, like: Batch | None) -> Batch:
        shards, lengths = self.planner.shards, list(shared.lengths)
        example, patches = checked_example(shared, self.accepted), patch_counts(shared, self.accepted)
        arrangement = self.planner.arrange(lengths, None if like is None else shape_of(like, shards), patches)
        own = sorted(index for shard in self._own_shards for bin_ in arrangement.bins[shard::shards] for index in bin_)
        samples = read_samples(shared, own, example, self.accepted)
        counts, forms = np.array([len(shared)], np.int32), layer_forms([example])
        global_batch = GlobalBatch(lengths, patches, samples, example, counts, sizes_fingerprint(shared), forms)
        return fill(global_batch, arrangement, self.planner, like, self._own_shards)

    def check(self, batch: Batch) -> None:
        """Refuse a Batch that another engine collated, unless it fits this one."""
        self.planner.check_shape(shape := shape_of(batch, self.planner.shards))
        if any(x.shape[2] != self.planner.stages * shape.patches for x in batch.patches.values()):
            raise DatumError("this Batch was collated for another pipeline; collate with this engine")

    def fingerprint(self, datums: Sequence[Datum] | SharedDatums) -> np.uint32:
        """Check the Datums of a call, and give the fingerprint that its Batch will have."""
        if isinstance(datums, SharedDatums):
            self.planner.check_lengths(datums.lengths)
            return sizes_fingerprint(datums)
        if not self.group.alone:
            return self._global_batch(datums, None).fingerprint
        samples = check_datums(datums, self.accepted)
        self.planner.check_lengths([len(sample.input_ids) for sample in samples])
        return fingerprint(samples)

    def _global_batch(self, datums: Sequence[Datum], like: Shape | None) -> GlobalBatch:
        samples: list[Sample] = []

        def check_own() -> dict[str, Any]:
            if not isinstance(datums, list | tuple) or datums:
                samples.extend(check_datums(datums, self.accepted))
            lengths = [len(sample.input_ids) for sample in samples]
            self.planner.check_lengths(lengths, like)
            form = _form(samples[0]) if samples else None
            sizes = {"lengths": lengths, "patches": [sample.patches for sample in samples]}
            arrays = {name: np.array(x, np.int32) for name, x in sizes.items()}
            return {**arrays, "form": form, "layer_forms": layer_forms(samples)}

        found = dict(zip(self.group.members, self.group.gather(check_own), strict=True))
        # A one-token Datum fits two layouts, so a process with a longer one decides.
        anchor = max(found, key=lambda member: min(2, found[member]["lengths"].max(initial=0)))
        if found[anchor]["form"] is None:
            raise DatumError("expected at least one Datum, got an empty list on every process")
        template = _template(found[anchor]["form"])

        def check_against_anchor() -> int:
            samples[:] = check_like(samples, datums, template, f"the Datums of process {anchor}", self.accepted)
            return int(fingerprint(samples))

        checksum = zlib.crc32(np.array(self.group.gather(check_against_anchor), np.uint32).tobytes())
        counts = np.zeros(jax.process_count(), np.int32)
        counts[list(found)] = [len(own["lengths"]) for own in found.values()]
        lengths, patches = (
            np.concatenate([x[name] for x in found.values()]).tolist() for name in ("lengths", "patches")
        )
        held = dict(enumerate(samples, int(counts[: self.group.own].sum())))
        forms = {name: x for own in found.values() for name, x in own["layer_forms"].items()}
        return GlobalBatch(lengths, patches, held, template, counts, np.uint32(checksum), forms)

    def _exchange(self, global_batch: GlobalBatch, bins: Bins) -> dict[int, Sample]:
        """The samples that this process's devices train on."""
        shards, own = self.planner.shards, self.group.own
        holders = collections.defaultdict(set)
        for device, shard in self._shard_of.items():
            holders[shard].add(device.process_index)
        encoders = {(self._shard_of[device], device.process_index) for device in self._first_stage}
        owners = np.repeat(np.arange(len(global_batch.counts)), global_batch.counts).tolist()
        routes = [
            (index, holder, (n % shards, holder) in encoders)
            for n, members in enumerate(bins)
            for index in members
            for holder in holders[n % shards]
        ]
        outgoing = collections.defaultdict(list)
        for index, holder, encodes in routes:
            if owners[index] == own != holder:
                sample = global_batch.samples[index]
                values = {name: x for name, x in sample.values.items() if not _replicated(sample, name)}
                media = sample.media and self._as_message(sample.media, encodes)
                outgoing[holder].append([index, sample.input_ids, values, sample.layer_inputs, media])
        senders = {owners[index] for index, holder, _ in routes if holder == own != owners[index]}
        received = (item for message in self.group.exchange(outgoing, senders) for item in message)
        others = {
            index: dataclasses.replace(
                global_batch.template,
                input_ids=ids,
                values=values,
                layer_inputs=layer_inputs,
                media=media and Media(*media),
            )
            for index, ids, values, layer_inputs, media in received
        }
        return {**global_batch.samples, **others}

    def _as_message(self, media: Media, with_arrays: bool) -> list[Any]:
        assert self.planner.media is not None
        forms = self.planner.media.forms if with_arrays else {}
        return list(media._replace(arrays={name: media.arrays[name].astype(kind) for name, (kind, _) in forms.items()}))


def _replicated(sample: Sample, name: str) -> bool:
    return sample.fields[name].layout is Layout.REPLICATED


def _form(sample: Sample) -> dict[str, Any]:
    """What a sample has in common with the others of its call, as a message."""
    return {
        name: [field.layout.value, list(field.features), sample.pads[name], field.pad]
        + ([sample.values[name]] if _replicated(sample, name) else [])
        for name, field in sample.fields.items()
    }


def _template(form: Mapping[str, Any]) -> Sample:
    template = Sample(np.zeros(0, np.int32), {}, {}, {})
    for name, (layout, features, pad, pad_text, *replicated) in form.items():
        template.fields[name], template.pads[name] = Field(Layout(layout), pad.dtype, tuple(features), pad_text), pad
        if replicated:
            template.values[name] = replicated[0]
    return template
