"""Widen a quantised matrix to the compute type, in one element-wise pass, when its layer runs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jengine.kernels.codes import Form

# One primitive, so that a recomputation policy can keep neither the result nor anything on the way to it.
WIDEN_PRIMITIVE = "widen"
_widen_p = Primitive(WIDEN_PRIMITIVE)


def widen(words: jax.Array, after: jax.Array, form: Form, shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
    """The [..., rows, width] values, of which `shape` gives the last two sizes. They have no gradient.

    They wait for `after`, the layer's input. XLA could otherwise widen every layer at once, or outside a loop.
    """
    return _widen_p.bind(words, after, form=form, sides=tuple(shape[-2:]), dtype=jnp.dtype(dtype))


def _widen(words: jax.Array, after: jax.Array, *, form: Form, sides: tuple[int, int], dtype: jnp.dtype) -> jax.Array:
    words, _ = lax.optimization_barrier((words, after))
    return form.decode(words, *sides).astype(dtype)


def _result_type(words: Any, _: Any, *, form: Form, sides: tuple[int, int], dtype: jnp.dtype) -> Any:
    return jax.core.ShapedArray((*words.shape[:-2], *sides), dtype)


_widen_p.def_impl(_widen)
_widen_p.def_abstract_eval(_result_type)
ad.defjvp(_widen_p, None, None)
mlir.register_lowering(_widen_p, mlir.lower_fun(_widen, multiple_results=False))
