"""Quantise and decode on the host, a few rows at a time, so that no device or mesh changes a value."""

import concurrent.futures
import itertools
import math
import os
from collections.abc import Callable

import ml_dtypes
import numpy as np

from jengine.kernels.codes import TABLES, WORD, Form, Shape

Box = tuple[slice, ...]
_VALUES_AT_ONCE = 2**20
_THREADS = min(8, os.cpu_count() or 1)
_FP8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
_TINY = np.float32(1e-30)  # A block of zeros is divided by this.


def quantise(form: Form, shape: Shape, read: Callable[[Box], np.ndarray], index: Box = ()) -> np.ndarray:
    """The `index` of a tensor's words. `read` gives whole rows of the tensor in float32."""

    def words(box: Box) -> np.ndarray:
        return _rounded(form, read((*box[:-1], _rows_of(box[-1], form, shape))))

    return in_pieces(form, shape, words, index)


def in_pieces(form: Form, shape: Shape, words: Callable[[Box], np.ndarray], index: Box = ()) -> np.ndarray:
    """The `index` of a tensor's words, from a function that gives a few whole rows of them."""
    held = form.held_shape(shape)
    *rows, columns = (range(size)[at] for size, at in zip(held, (*index, *[slice(None)] * len(held)), strict=False))
    out = np.empty([len(axis) for axis in (*rows, columns)], WORD)

    def fill(box: Box) -> None:
        within = tuple(slice(at.start - axis.start, at.stop - axis.start) for at, axis in zip(box, rows, strict=True))
        out[within] = words(box)[..., columns.start : columns.stop]

    _for_each_piece(fill, rows, form.joined * shape[-1])
    return out


def dequantise(form: Form, shape: Shape, words: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The values that a step in the compute type `dtype` multiplies by, as float32."""
    out = np.empty(shape, np.float32)

    def fill(box: Box) -> None:
        rows = _rows_of(box[-1], form, shape)
        out[*box[:-1], rows] = form.decode(words[box], rows.stop - rows.start, shape[-1]).astype(dtype, copy=False)

    _for_each_piece(fill, [range(size) for size in words.shape[:-1]], form.joined * shape[-1])
    return out


def _rows_of(rows_of_words: slice, form: Form, shape: Shape) -> slice:
    return slice(rows_of_words.start * form.joined, min(rows_of_words.stop * form.joined, shape[-2]))


def _for_each_piece(run: Callable[[Box], None], axes: list[range], width: int) -> None:
    """A piece is some rows of one matrix."""
    *stack, rows = axes
    step = math.ceil(_VALUES_AT_ONCE / width)
    matrices = ([slice(n, n + 1) for n in axis] for axis in stack)
    boxes = list(itertools.product(*matrices, [slice(n, min(n + step, rows.stop)) for n in rows[::step]]))
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(run, boxes))


def _rounded(form: Form, values: np.ndarray) -> np.ndarray:
    """Each block's largest magnitude gets the largest code, and every value the nearest."""
    *stack, rows, width = values.shape
    if missing := -rows % form.joined:
        values = np.pad(values, [*[(0, 0)] * len(stack), (0, missing), (0, 0)])
    values = values.reshape(*stack, -1, form.joined * width)
    if missing := -values.shape[-1] % form.block:
        values = np.pad(values, [*[(0, 0)] * len(stack), (0, 0), (0, missing)])
    blocks = values.reshape(*values.shape[:-1], -1, form.block)
    table = TABLES[form.values]
    top, absmax = table[np.isfinite(table)].max(), np.abs(blocks).max(axis=-1)
    scales = absmax / top
    with np.errstate(invalid="ignore"):  # The engine names a tensor that is not finite.
        if form.exponents:
            scales = np.exp2(np.ceil(np.log2(np.maximum(scales, _TINY))))
            absmax = scales * top
        # By the reciprocal, as in bitsandbytes. A quotient would round some values to another code.
        codes = _nearest(form, blocks * (1 / np.maximum(absmax, _TINY) * top)[..., None])
    zero_points = np.full(scales.shape, np.argmax(table == 0), np.uint8)
    return form.pack(codes.reshape(values.shape), scales, zero_points)


def _nearest(form: Form, x: np.ndarray) -> np.ndarray:
    if form.values == "int8":
        return np.rint(x).astype(np.int8).view(np.uint8)
    if form.values in _FP8:
        return x.astype(_FP8[form.values]).view(np.uint8)
    table = TABLES[form.values]
    order = np.argsort(table, kind="stable").astype(np.uint8)
    rank = np.zeros(x.shape, np.uint8)
    # Fifteen comparisons are several times faster than a binary search.
    for midpoint in (table[order[:-1]] + table[order[1:]]) / 2:
        rank += (x > midpoint).view(np.uint8)
    return rank if (order == np.arange(16)).all() else order[rank]
