"""Convolution."""

import functools
import math

from torch_ferrum.launch import Candidates, Spec, bucket, in_three_dimensions
from torch_ferrum.mps.activation import ACTIVATIONS
from torch_ferrum.mps.product import TILE_THREADS
from torch_ferrum.mps.runtime.launcher import Grid, Shader, divide_up, in_quads

_TILE_PIXELS, _TILE_FILTERS = 64, (16, 64)
_DIRECT_FILTERS = 4
"""Groups of up to this many filters would leave most of a tile idle."""


def conv(
    out: Spec,
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    activation: str,
) -> Candidates:
    (out, x, weight), steps = in_three_dimensions((out, x, weight), stride, padding, dilation)
    pixels, filters, k = out.numel // out.shape[1], out.shape[1] // groups, math.prod(weight.shape[1:])
    sizes = weight.shape[1:]
    values = {
        "x_strides": x.strides,
        "out_strides": out.strides,
        "filter_stride": weight.strides[0],
        "x_sizes": x.shape[2:],
        "out_sizes": out.shape[2:],
        **steps._asdict(),
        "filter_sizes": sizes,
        "filter_strides": [step if size > 1 else 1 for size, step in zip(sizes, weight.strides[1:], strict=True)],
        "pixels": pixels,
        "K": k,
        "filters": filters,
        "activation": ACTIVATIONS.index(activation),
        "has_bias": bias is not None,
        "weight_aligned": in_quads(weight._replace(shape=(weight.shape[0], k), strides=(weight.strides[0], 1))),
    }
    threads = Grid.of_threads(pixels, out.shape[1])
    options = {"direct": functools.partial(Shader, "conv.convolve_directly", (x.dtype,), threads, **values)}
    for n in _TILE_FILTERS:
        grid = Grid.of_groups(TILE_THREADS, divide_up(filters, n), divide_up(pixels, _TILE_PIXELS), groups)
        options[f"tile-{n}"] = functools.partial(Shader, "conv.convolve_tiles", (x.dtype, n), grid, **values)
    narrow, wide = _TILE_FILTERS
    default = "direct" if filters <= _DIRECT_FILTERS else f"tile-{narrow if filters <= 2 * narrow else wide}"
    shape = f"{bucket(pixels)} pixels, weight {list(weight.shape)} in {groups}, steps {list(steps)}"
    problem = f"{str(x.dtype).removeprefix('torch.')} {shape}{', channels last' * (x.strides[1] == 1)}"
    return Candidates(problem, options, default, fallback=default)
