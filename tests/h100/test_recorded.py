"""The record answers only for the very program that it was made from."""

import json

import jax
import pytest
import recorded
from compiling import MARKS

from compiled import cards
from jengine.kernels.norm import rms_norm

pytestmark = MARKS


def norm(epsilon=0.1, rows=16, scope="norm", donate=(), options=None):
    mesh = jax.sharding.Mesh(cards(1), ("data",))

    @jax.shard_map(mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    def apply(x):
        with jax.named_scope(scope):
            return rms_norm(x, x[0].astype("float32"), epsilon)

    x = jax.ShapeDtypeStruct((rows, 256), "bfloat16", sharding=jax.NamedSharding(mesh, jax.P()))
    return recorded.Program(lambda: jax.jit(apply, donate_argnums=donate).lower(x), options or {})


def test_any_change_to_a_program_changes_its_digest():
    options = {"xla_gpu_enable_triton_gemm": False}
    # The epsilon is only in the kernel's own code.
    changed = [norm(epsilon=0.1000001), norm(rows=32), norm(scope="other"), norm(donate=0), norm(options=options)]
    digests = [program.digest for program in (norm(), norm(), *changed)]
    assert digests[0] == digests[1] and len(set(digests)) == 1 + len(changed)


def test_what_the_record_lacks_is_compiled(tmp_path, monkeypatch):
    call = 'custom_call_target="mosaic_gpu'
    record = tmp_path / "record.jsonl"
    record.write_text(json.dumps({"program": norm().digest, "question": f"count {call}", "answer": 7}))
    monkeypatch.setattr(recorded, "RECORD", record)
    monkeypatch.delenv("JENGINE_NEW_RECORD", raising=False)
    assert norm().count(call) == 7
    with pytest.warns(UserWarning, match="not in the record"):
        assert norm(epsilon=0.2).count(call) == 1
    with pytest.warns(UserWarning, match="not in the record"):
        assert norm().lines(call) == 1
