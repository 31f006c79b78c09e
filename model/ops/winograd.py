"""Faster fp32 3x3 convolutions on CPUs, by Winograd's minimal filtering (Lavin and Gray 2016).

Direct convolution already runs near a CPU's peak, so only fewer multiplications help. In
F(4x4, 3x3), a 4x4 tile of output is A' [(G w G') * (B' x B)] A, for a 6x6 tile x of input: 36
products in place of 144. Summed over the channels, they are 36 matrix products.

Maps are `[B, H, W, C]`, weights `[outputs, 3, 3, inputs]`, and transformed tiles `[36, tiles, C]`.
"""

import math
import threading
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from model.ops.cpu import LANES
from model.ops.simd import if_greater, inline, kernel, load, prefetch, splat, spread, step, store

FEW_TILES = 24  # at once on a thread, or more for a layer whose weights overflow the cache
SMALL_MAP = 144  # tiles, up to which the weights are the larger part of the work
GRADIENT_TILES, GRADIENT_OUTPUTS = 128, 24  # at once, so that they stay in the cache
SKEW = 16  # rows that lie a power of two apart would share too few of the cache's sets


# Each matrix, times a tuple of vectors.
@inline
def _bt(d: Any) -> Any:
    even, odd, near, far = d[4] - 4 * d[2], d[3] - 4 * d[1], d[4] - d[2], d[3] - d[1]
    first, last = near + 4 * (d[0] - d[2]), d[5] - d[3] - 4 * far
    return first, even + odd, even - odd, near + 2 * far, near - 2 * far, last


@inline
def _at(m: Any) -> Any:
    even, odd, near, far = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return m[0] + even + near, odd + 2 * far, even + 4 * near, odd + 8 * far + m[5]


@inline
def _a(y: Any) -> Any:
    even, odd, near, far = y[0] + y[2], y[1] + y[3], y[0] + 4 * y[2], 2 * y[1] + 8 * y[3]
    return y[0], even + odd, even - odd, near + far, near - far, y[3]


@inline
def _g(w: Any) -> Any:
    even, odd = -1 / 6 * (w[0] + w[2]), -1 / 6 * w[1]
    near, far = 1 / 24 * w[0] + 1 / 6 * w[2], 1 / 12 * w[1]
    return 1 / 4 * w[0], even + odd, even - odd, near + far, near - far, w[2]


@inline
def _gt(u: Any) -> Any:
    even, near = -1 / 6 * (u[1] + u[2]), u[3] + u[4]
    middle = 1 / 6 * (u[2] - u[1]) + 1 / 12 * (u[3] - u[4])
    return 1 / 4 * u[0] + even + 1 / 24 * near, middle, even + 1 / 6 * near + u[5]


@inline
def _sixes(count: int) -> int:
    return (count + 5) // 6 * 6


@inline
def _count_tiles(x: Any) -> int:
    return len(x) * ((x.shape[1] + 3) // 4) * ((x.shape[2] + 3) // 4)


@inline
def _corner(x: Any, tile: int) -> Any:
    """A tile's picture, top and left."""
    rows, columns = (x.shape[1] + 3) // 4, (x.shape[2] + 3) // 4
    return tile // (rows * columns), tile // columns % rows * 4, tile % columns * 4


@inline
def _cell(x: Any, b: int, y: int, column: int, c: int) -> Any:
    inside = b < len(x) and 0 <= y < x.shape[1] and 0 <= column < x.shape[2]
    return load(x, (b, y, column, c)) if inside else splat(0)


@inline
def _four(x: Any, b: int, y: int, left: int, c: int) -> Any:
    first = _cell(x, b, y, left, c), _cell(x, b, y, left + 1, c)
    return (*first, _cell(x, b, y, left + 2, c), _cell(x, b, y, left + 3, c))


@inline
def _bt_row(x: Any, b: int, y: int, left: int, c: int) -> Any:
    before, after = _cell(x, b, y, left - 1, c), _cell(x, b, y, left + 4, c)
    return _bt((before, *_four(x, b, y, left, c), after))


@inline
def _g_row(taps: Any, first: int, c: int) -> Any:
    return _g(
        (load(taps, (first, c, 0)), load(taps, (first + 1, c, 0)), load(taps, (first + 2, c, 0)))
    )


@inline
def _column(tiles: Any, j: int, t: int, c: int) -> Any:
    top = load(tiles, (j, t, c)), load(tiles, (j + 6, t, c)), load(tiles, (j + 12, t, c))
    low = load(tiles, (j + 18, t, c)), load(tiles, (j + 24, t, c)), load(tiles, (j + 30, t, c))
    return top + low


@inline
def _store_column(tiles: Any, j: int, t: int, c: int, values: Any) -> None:
    for i in range(6):
        store(tiles, (6 * i + j, t, c), values[i])


@inline
def _spread_tile(x: Any, b: int, y: int, left: int, c: int, to: Any, row: int, place: int) -> None:
    r0, r1 = _bt_row(x, b, y - 1, left, c), _bt_row(x, b, y, left, c)
    r2, r3 = _bt_row(x, b, y + 1, left, c), _bt_row(x, b, y + 2, left, c)
    r4, r5 = _bt_row(x, b, y + 3, left, c), _bt_row(x, b, y + 4, left, c)
    for j in range(6):
        _store_column(to, j, row, place, _bt((r0[j], r1[j], r2[j], r3[j], r4[j], r5[j])))


@step
def _spread_inputs(x: Any, first: int, start: int, stop: int, tiles: Any) -> None:
    for t in range(start, stop):
        b, y, left = _corner(x, first + t)
        for c in range(0, x.shape[3], LANES):
            _spread_tile(x, b, y, left, c, tiles, t, c)


@kernel
def _spread_both(x: Any, grad: Any, first: int, panels: Any, grads: Any) -> None:
    """For the weights' gradient, in which the inputs' tiles take the filters' part."""
    for t in prange(grads.shape[1]):
        b, y, left = _corner(x, np.int64(first + t))
        for panel in range(panels.shape[1]):
            _spread_tile(x, b, y, left, panel * LANES, panels, panel, np.int64(t) * LANES)
        for c in range(0, grad.shape[3], LANES):
            r0, r1 = _a(_four(grad, b, y, left, c)), _a(_four(grad, b, y + 1, left, c))
            r2, r3 = _a(_four(grad, b, y + 2, left, c)), _a(_four(grad, b, y + 3, left, c))
            for j in range(6):
                _store_column(grads, j, t, c, _a((r0[j], r1[j], r2[j], r3[j])))


@step
def _spread_filters(w: Any, backward: bool, panel: int, filters: Any, place: int) -> None:
    """One panel of LANES outputs, from `[outputs, 9, inputs]` to `filters[:, place]`.

    `backward`, inputs and outputs swap, and each filter is turned half round.
    """
    taps, first = np.zeros((9, LANES, LANES), np.float32), panel * LANES
    for start in range(0, len(w) if backward else w.shape[2], LANES):
        for i in range(LANES if backward else min(LANES, len(w) - first)):
            for tap in range(9):
                if backward:
                    prefetch(w, (start + LANES + i, tap, first))
                    store(taps, (8 - tap, i, 0), load(w, (start + i, tap, first)))
                else:
                    prefetch(w, (first + i, tap, start + LANES))
                    for c in range(LANES):
                        taps[tap, c, i] = w[first + i, tap, np.uint64(start + c)]
        for c in range(LANES):
            r0, r1, r2 = _g_row(taps, 0, c), _g_row(taps, 3, c), _g_row(taps, 6, c)
            for j in range(6):
                _store_column(filters, j, place, (start + c) * LANES, _g((r0[j], r1[j], r2[j])))


@step
def _multiply(tiles: Any, count: int, filters: Any, products: Any) -> None:
    """Six tiles by one panel of outputs at a time, which fills the registers."""
    inputs, passes = (filters.shape[2] - SKEW) // LANES, _sixes(count) // 6
    pace = (LANES + passes - 1) // passes  # at which the next panel arrives just in time
    for k in range(36):
        x, sums = tiles[k], products[k]
        for panel in range(filters.shape[1]):
            for p in range(passes):
                s0 = s1 = s2 = s3 = s4 = s5 = splat(0)
                t, ahead = 6 * p, p * inputs * pace
                for c in range(inputs):
                    prefetch(filters, (k, panel + 1, ahead + c * pace))
                    w = load(filters, (k, panel, c * LANES))
                    s0, s1 = s0 + spread(x, (t, c)) * w, s1 + spread(x, (t + 1, c)) * w
                    s2, s3 = s2 + spread(x, (t + 2, c)) * w, s3 + spread(x, (t + 3, c)) * w
                    s4, s5 = s4 + spread(x, (t + 4, c)) * w, s5 + spread(x, (t + 5, c)) * w
                six = (s0, s1, s2, s3, s4, s5)
                for i in range(6):
                    store(sums, (t + i, panel * LANES), six[i])


@step
def _gather_outputs(
    tiles: Any, first: int, count: int, channel: int, width: int, bias: Any, floor: float, y: Any
) -> None:
    for t in range(count):
        b, top, left = _corner(y, first + t)
        for c in range(0, width, LANES):
            c0, c1 = _at(_column(tiles, 0, t, c)), _at(_column(tiles, 1, t, c))
            c2, c3 = _at(_column(tiles, 2, t, c)), _at(_column(tiles, 3, t, c))
            c4, c5 = _at(_column(tiles, 4, t, c)), _at(_column(tiles, 5, t, c))
            shift, least = load(bias, (channel + c,)), splat(floor)
            for i in range(4):
                row = _at((c0[i], c1[i], c2[i], c3[i], c4[i], c5[i]))
                for j in range(4):
                    if top + i < y.shape[1] and left + j < y.shape[2]:
                        value, cell = row[j] + shift, (b, top + i, left + j, channel + c)
                        store(y, cell, if_greater(least, value, least, value))


@kernel
def _by_tiles(
    x: Any, w: Any, backward: bool, bias: Any, floor: float, tiles: Any, filters: Any, y: Any
) -> None:
    """Each thread takes a few tiles at a time through all three steps, in its own cache."""
    for panel in prange(filters.shape[1]):
        _spread_filters(w, backward, np.int64(panel), filters, np.int64(panel))
    threads, at_once, total, zero = len(tiles), tiles.shape[2], _count_tiles(x), np.int64(0)
    for thread in prange(threads):
        end = np.int64(thread + 1) * total // threads
        # Each of the 36 products overwrites the inputs of the one before.
        inputs, products = tiles[thread, 1:], tiles[thread]
        for first in range(np.int64(thread) * total // threads, end, at_once):
            count = min(at_once, end - first)
            _spread_inputs(x, first, zero, _sixes(count), inputs)
            _multiply(inputs, count, filters, products)
            _gather_outputs(products, first, count, zero, len(bias), bias, floor, y)


@kernel
def _by_panels(
    x: Any,
    w: Any,
    backward: bool,
    bias: Any,
    floor: float,
    tiles: Any,
    filters: Any,
    products: Any,
    y: Any,
) -> None:
    """Each thread takes a panel of outputs at a time, whose weights then never leave the cache."""
    threads, total, zero = len(filters), _count_tiles(x), np.int64(0)
    for t in prange(tiles.shape[1]):
        _spread_inputs(x, zero, np.int64(t), np.int64(t + 1), tiles)
    for thread in prange(threads):
        for panel in range(np.int64(thread), len(bias) // LANES, threads):
            _spread_filters(w, backward, panel, filters[thread], zero)
            _multiply(tiles, total, filters[thread], products[thread])
            _gather_outputs(
                products[thread], zero, total, panel * LANES, np.int64(LANES), bias, floor, y
            )


@step
def _add_filters(filters: Any, first: int, count: int, w: Any) -> None:
    for k in range(count):
        for c in range(0, w.shape[3], LANES):
            c0, c1 = _gt(_column(filters, 0, k, c)), _gt(_column(filters, 1, k, c))
            c2, c3 = _gt(_column(filters, 2, k, c)), _gt(_column(filters, 3, k, c))
            c4, c5 = _gt(_column(filters, 4, k, c)), _gt(_column(filters, 5, k, c))
            for i in range(3):
                row = _gt((c0[i], c1[i], c2[i], c3[i], c4[i], c5[i]))
                for j in range(3):
                    store(w, (first + k, i, j, c), load(w, (first + k, i, j, c)) + row[j])


@kernel
def _by_outputs(grads: Any, panels: Any, products: Any, w: Any) -> None:
    """Each thread takes a few outputs at a time. `grads` are `[36, outputs, tiles]`."""
    threads, at_once = len(products), products.shape[2]
    for thread in prange(threads):
        end = np.int64(thread + 1) * len(w) // threads
        for first in range(np.int64(thread) * len(w) // threads, end, at_once):
            count = min(at_once, end - first)
            _multiply(grads[:, first:], count, panels, products[thread])
            _add_filters(products[thread], first, count, w)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    relu: bool = False,
    backward: bool = False,
) -> Tensor:
    """Outputs are padded to a multiple of LANES. `backward`, it takes their gradient to `x`'s."""
    inputs, total = x.shape[3], _count_tiles.py_func(x)
    outputs = math.ceil(weight.shape[3 if backward else 0] / LANES) * LANES
    y, shift = x.new_empty(*x.shape[:3], outputs), x.new_zeros(outputs)
    if bias is not None:
        shift[: len(bias)] = bias
    layer = (weight.flatten(1, 2), backward, shift, 0.0 if relu else -math.inf)
    threads, panel = torch.get_num_threads(), inputs * LANES + SKEW
    if total <= SMALL_MAP:
        tiles = x.new_empty(36, _sixes.py_func(total), inputs + SKEW)
        products = x.new_empty(threads, *tiles.shape[:2], LANES + SKEW)
        _by_panels(x, *layer, tiles, _scratch(threads, 36, 1, panel), products, y)
    else:
        each, most = math.ceil(total / threads), FEW_TILES * (1 if inputs * outputs <= 2**16 else 3)
        rows = _sixes.py_func(math.ceil(each / math.ceil(each / most)))
        tiles = x.new_empty(threads, 37, rows, max(inputs, outputs) + SKEW)
        _by_tiles(x, *layer, tiles, _scratch(36, outputs // LANES, panel), y)
    return y


def weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    inputs, outputs, total = x.shape[3], grad.shape[3], _count_tiles.py_func(x)
    at_once = math.ceil(total / math.ceil(total / GRADIENT_TILES))
    weight = x.new_zeros(outputs, 3, 3, inputs)
    products = _scratch(torch.get_num_threads(), 36, GRADIENT_OUTPUTS, inputs + SKEW)
    for first in range(0, total, at_once):
        count = min(at_once, total - first)
        panels = x.new_empty(36, inputs // LANES, count * LANES + SKEW)
        grads = x.new_empty(36, count, outputs + SKEW)  # the last six outputs may reach into SKEW
        _spread_both(x, grad, first, panels, grads)
        _by_outputs(grads.mT, panels, products, weight)
    return weight


_kept = threading.local()


def _scratch(*shape: int) -> Tensor:
    """Good until the next call. Fresh memory of this size costs more than filling it does."""
    if len(getattr(_kept, "floats", ())) < math.prod(shape):
        with torch.inference_mode(False):
            _kept.floats = torch.empty(math.prod(shape), dtype=torch.float32, device="cpu")
    return _kept.floats[: math.prod(shape)].view(shape)
