"""The factors of the delta rule that come from one token alone."""

import triton
import triton.language as tl

from torch_ferrum.triton.common.language import Block, Pointer, load_float

_FORGOTTEN = tl.constexpr(-200.0)
"""A log decay whose exponential is 0. Unlike -inf, it can be subtracted again."""


@triton.jit
def log_decay(a: Pointer, a_log: Pointer, dt_bias: Pointer, wanted: Block) -> Block:
    x = load_float(a, wanted) + tl.load(dt_bias)
    small = tl.exp(-tl.abs(x))
    # log(1 + small), which would lose the digits of a very small one.
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small / 5))))
    softplus = tl.where(x < 0, 0.0, x) + tl.where(small < 1 / 32, series, tl.log(1 + small))
    decay = -tl.exp(tl.load(a_log)) * softplus
    return tl.where(wanted, tl.where(decay < _FORGOTTEN, _FORGOTTEN, decay), 0.0)


@triton.jit
def inverse_length(x: Block) -> Block:
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, -1) + 1e-6)
