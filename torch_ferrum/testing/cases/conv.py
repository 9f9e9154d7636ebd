import math
from typing import Any

import torch

from torch_ferrum.testing.case import Arguments, Draw, builtin


def convolved(draw: Draw, shape: tuple[int, ...], filters: int, taps: tuple[int, ...], **options: Any) -> Arguments:
    filter_shape = (shape[1] // options.get("groups", 1), *taps)
    weight = draw.normal(filters, *filter_shape, std=math.prod(filter_shape) ** -0.5)
    return {"x": draw.normal(*shape), "weight": weight, "bias": draw.normal(filters), **options}


def _channels_last(draw: Draw, *names: str) -> Arguments:
    arguments = convolved(draw, (2, 32, 9, 11), 40, (3, 3), padding=[1], activation="relu")
    return arguments | {name: arguments[name].contiguous(memory_format=torch.channels_last) for name in names}


def _views(draw: Draw) -> Arguments:
    return {"x": draw.normal(3, 5, 20, 31)[:, 1:, ::2, 2:].mT, "weight": draw.normal(3, 2, 4, 6).permute(3, 2, 1, 0)}


_OP = "conv"

CASES = [
    builtin(_OP, "everything fused", convolved, (2, 3, 9, 10), 6, (3, 2), padding=[1, 2], activation="gelu"),
    builtin(_OP, "1-D, strided", convolved, (2, 20, 75), 33, (3,), stride=[2], padding=[1], activation="silu"),
    builtin(_OP, "1-D, long", convolved, (1, 80, 3_000), 64, (3,), padding=[1]),
    builtin(_OP, "2-D, 5 x 5", convolved, (10, 3, 25, 25), 6, (5, 5), activation="relu"),
    builtin(_OP, "2-D, many filters", convolved, (1, 96, 14, 14), 300, (3, 3), padding=[1]),
    builtin(_OP, "2-D, many pixels", convolved, (3, 3, 150, 150), 130, (7, 7), stride=[2], padding=[3]),
    builtin(_OP, "patches", convolved, (1, 3, 32, 48), 24, (16, 16), stride=[16]),
    builtin(_OP, "pointwise", convolved, (3, 17, 5, 1), 19, (1, 1)),
    builtin(_OP, "one pixel", convolved, (1, 5, 4, 3), 70, (4, 3)),
    builtin(
        _OP, "3-D", convolved, (2, 4, 6, 7, 9), 10, (2, 3, 2), stride=[2, 1, 3], padding=[1, 0, 2], dilation=[1, 2, 3]
    ),
    builtin(_OP, "groups", convolved, (2, 12, 8, 9), 15, (3, 3), groups=3, dilation=[2]),
    builtin(_OP, "depthwise", convolved, (1, 5, 40), 10, (4,), groups=5, padding=[3]),
    builtin(_OP, "padding wider than a filter", convolved, (1, 2, 3, 3), 4, (2, 2), padding=[5], stride=[2]),
    builtin(_OP, "padding near 32 bits", convolved, (4, 2, 9), 8, (1,), padding=[2**30 - 1], stride=[2**30 - 1]),
    builtin(_OP, "channels last", _channels_last, "x", "weight"),
    builtin(_OP, "channels last in x", _channels_last, "x"),
    builtin(_OP, "channels last in the weight", _channels_last, "weight"),
    builtin(_OP, "views", _views),
]
