import math
from collections.abc import Callable
from typing import Any

from torch_ferrum.testing.case import Arguments, Case, Draw, builtin

_ROW_ARGUMENTS = {
    "rms_norm": ("weight",),
    "fused_add_rms_norm": ("weight",),
    "rms_norm_add": ("weight",),
    "layer_norm": ("weight", "bias"),
    "softmax": (),
    "logsumexp": (),
}


def rows(draw: Draw, op: str, *shape: int, mean: float = 0, std: float = 2, **overrides: float | None) -> Arguments:
    arguments = {"x": draw.normal(*shape, mean=mean, std=std)}
    if op in ("fused_add_rms_norm", "rms_norm_add"):
        arguments["residual"] = draw.normal(*shape, std=std)
    return arguments | {name: draw.normal(shape[-1], mean=1, std=0.3) for name in _ROW_ARGUMENTS[op]} | overrides


def float32_norms(draw: Draw, build: Callable[..., Arguments], *args: Any, **options: Any) -> Arguments:
    """The arguments that `build` draws, with the weights of their norms in float32."""
    arguments = build(draw, *args, **options)
    names = arguments.keys() & ({"weight"} if build is rows else {"norm_weight", "q_norm", "k_norm"})
    return arguments | {name: arguments[name].float() * 1.001 for name in names}


def gated_heads(draw: Draw, *shape: int, size: int, std: float = 2, **options: object) -> Arguments:
    gate = draw.normal(*shape[:-1], shape[-1] + 8, std=2)[..., 8:]
    return {"x": draw.normal(*shape, std=std), "gate": gate, "weight": draw.normal(size, mean=1, std=0.3), **options}


def _padded(draw: Draw, op: str) -> Arguments:
    return rows(draw, op, 6, 64) | {"x": draw.normal(6, 101)[:, 3:67]}


def _scaled(draw: Draw, *shape: int, **overrides: Any) -> Arguments:
    residual = draw.normal(*shape[:-1], shape[-1] + 8)[..., 8:]
    return rows(draw, "rms_norm_add", *shape, **overrides) | {"residual": residual, "scale": draw.normal(1, mean=3)}


def _masked(draw: Draw, width: int) -> Arguments:
    """Rows that begin with a long run of -inf, end with one, or hold nothing else."""
    x = draw.normal(3, width)
    x[0, :-3], x[1, 2:], x[2] = -math.inf, -math.inf, -math.inf
    return {"x": x}


def _not_finite(draw: Draw, width: int) -> Arguments:
    x = draw.normal(4, width)
    x[0, 1], x[1, -1], x[2, 0], x[2, -2], x[3] = math.inf, math.nan, math.inf, math.nan, math.nan
    return {"x": x}


def _common(op: str) -> list[Case]:
    return [
        builtin(op, "odd width", rows, op, 3, 5, 37),
        builtin(op, "one row", rows, op, 576),
        builtin(op, "width 1", rows, op, 4, 1),
        builtin(op, "many rows", rows, op, 70, 4096),
        builtin(op, "very wide rows", rows, op, 2, 131_075),
        builtin(op, "padded rows", _padded, op),
        builtin(op, "squares beyond float16", rows, op, 4, 256, std=5000),
    ]


CASES = [
    *_common("rms_norm"),
    builtin("rms_norm", "no weight, eps matters", rows, "rms_norm", 9, 128, std=0.1, weight=None, eps=0.01),
    builtin("rms_norm", "zeros", rows, "rms_norm", 4, 256, std=0),
    *(builtin("rms_norm", f"float32 weight of {n}", float32_norms, rows, "rms_norm", 3, n) for n in (37, 1152)),
    *_common("fused_add_rms_norm"),
    builtin("fused_add_rms_norm", "float32 weight", float32_norms, rows, "fused_add_rms_norm", 3, 64),
    builtin("fused_add_rms_norm", "no weight, eps matters", rows, "fused_add_rms_norm", 9, 128, weight=None, eps=3.0),
    builtin("rms_norm_add", "scaled", _scaled, 3, 5, 37),
    builtin("rms_norm_add", "no weight, eps matters", _scaled, 9, 128, weight=None, eps=3.0),
    builtin("rms_norm_add", "very wide rows", _scaled, 2, 33_003),
    builtin("rms_norm_add", "float32 weight", float32_norms, rows, "rms_norm_add", 3, 3840),
    builtin("rms_norm_add", "squares beyond float16", rows, "rms_norm_add", 4, 256, std=5000),
    builtin("gated_rms_norm", "odd heads, eps matters", gated_heads, 3, 5, 3 * 37, size=37, eps=3.0),
    builtin("gated_rms_norm", "32 heads of 128", gated_heads, 70, 4096, size=128),
    builtin("gated_rms_norm", "a sigmoid gate", gated_heads, 3, 96, size=32, activation="sigmoid"),
    builtin("gated_rms_norm", "one very wide head", gated_heads, 2, 40_003, size=40_003),
    builtin("gated_rms_norm", "squares beyond float16", gated_heads, 4, 256, size=64, std=5000),
    *_common("layer_norm"),
    builtin("layer_norm", "no weight, eps matters", rows, "layer_norm", 9, 128, weight=None, eps=3.0),
    builtin("layer_norm", "no bias", rows, "layer_norm", 9, 128, bias=None),
    builtin("layer_norm", "mean far from zero", rows, "layer_norm", 16, 1000, mean=100),
    *_common("softmax"),
    builtin("softmax", "all far below zero", rows, "softmax", 3, 37, mean=-1000),
    builtin("softmax", "masked", _masked, 100),
    builtin("softmax", "masked and very wide", _masked, 70_000),
    *_common("logsumexp"),
    builtin("logsumexp", "all far below zero", rows, "logsumexp", 3, 37, mean=-1000),
    *(builtin("logsumexp", f"masked among {n}", _masked, n) for n in (100, 70_000)),
    *(builtin("logsumexp", f"not finite among {n}", _not_finite, n) for n in (100, 9000)),
]
