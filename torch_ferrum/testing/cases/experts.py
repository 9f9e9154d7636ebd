import math
from collections.abc import Callable
from typing import Any

import torch

from torch_ferrum.quant import rounding
from torch_ferrum.quant.layout import BLOCK, TILE, Layout
from torch_ferrum.testing.case import Arguments, Draw, builtin
from torch_ferrum.testing.cases import quantized
from torch_ferrum.testing.cases.norm import float32_norms


def routing(draw: Draw, tokens: int, experts: int, top_k: int, std: float = 2, **options: Any) -> Arguments:
    return {"logits": draw.normal(tokens, experts, std=std), "top_k": top_k, **options}


def scaled_routing(draw: Draw, *sizes: int, in_float32: bool = False, **options: Any) -> Arguments:
    scales = draw.uniform(sizes[1], low=0.5, high=2)
    return routing(draw, *sizes, **options) | {"expert_scales": scales if in_float32 else scales.to(draw.dtype)}


def biased_routing(draw: Draw, *sizes: int, mean: float = 0, **options: Any) -> Arguments:
    return routing(draw, *sizes, **options) | {"bias": draw.uniform(sizes[1], low=mean - 0.2, high=mean + 0.2)}


def _with(draw: Draw, build: Callable[[Draw], Arguments], **options: Any) -> Arguments:
    return build(draw) | options


def _tied_groups(draw: Draw) -> Arguments:
    logits = draw.integers(9, 1, 7, low=-2, high=2).expand(-1, 6, -1).flatten(1).to(draw.dtype)
    return {"logits": logits, "top_k": 12, "groups": 6, "top_groups": 3}


def _ties(draw: Draw) -> Arguments:
    logits = draw.integers(9, 70, low=-2, high=1).to(draw.dtype)
    return {"logits": logits * (1 - 2 * draw.integers(9, 70, high=2)).where(logits == 0, 1), "top_k": 30}


def _not_finite(draw: Draw) -> Arguments:
    logits = draw.normal(7, 20)
    logits[0], logits[1, 17], logits[3, 2], logits[4], logits[5, :-2] = math.nan, math.nan, math.inf, *[-math.inf] * 2
    return {"logits": logits, "top_k": 4}


def mixture(
    draw: Draw, tokens: int, top_k: int, experts: int, width: int, inner: int, *extras: str, **options: Any
) -> Arguments:
    optional = {"residual": draw.normal(tokens, width), "norm_weight": draw.normal(width, mean=1, std=0.3)}
    return {
        "x": draw.normal(tokens, width),
        "ids": draw.uniform(tokens, experts).topk(top_k).indices.int(),
        "weights": draw.uniform(tokens, top_k),
        "gate_up": draw.normal(experts, 2 * inner, width, std=width**-0.5),
        "down": draw.normal(experts, width, inner, std=inner**-0.5),
        **{name: optional[name] for name in extras},
        **options,
    }


def _orders(draw: Draw, experts: int, width: int) -> torch.Tensor:
    return torch.stack([draw.permutation(width) for _ in range(experts)]).int()


def with_biases(draw: Draw, build: Callable[..., Arguments], *sizes: Any, **options: Any) -> Arguments:
    arguments = build(draw, *sizes, **options)
    for name in ("gate_up", "down", "up"):
        if name in arguments:
            experts, rows = arguments[name].shape[:2]
            height = TILE if arguments.get(f"{name}_layout") else 1
            arguments[f"{name}_bias"] = draw.normal(experts, rows * height, std=0.5)
    return arguments


def in_act_order(draw: Draw, build: Callable[..., Arguments], *sizes: Any, **options: Any) -> Arguments:
    arguments = build(draw, *sizes, **options)
    shape = len(arguments["down"]), arguments["x"].shape[1]
    return arguments | {f"{name}_order": _orders(draw, *shape) for name in ("gate_up", "up") if name in arguments}


def with_up_apart(draw: Draw, build: Callable[..., Arguments], *sizes: Any, **options: Any) -> Arguments:
    arguments = build(draw, *sizes, **options)
    return arguments | dict(zip(("gate_up", "up"), arguments["gate_up"].chunk(2, 1), strict=True))


def _as_transformers_calls(draw: Draw, tokens: int) -> Arguments:
    arguments = mixture(draw, tokens, 2, 8, 64, 96)
    return arguments | {"ids": arguments["ids"].long(), "weights": arguments["weights"].to(draw.dtype)}


def _stray_ids(draw: Draw, tokens: int) -> Arguments:
    """The first token is padding. No token uses the last expert."""
    arguments = mixture(draw, tokens, 3, 16, 48, 32, "residual")
    ids = arguments["ids"].long() % 15
    ids[0], ids[1::3, 0], ids[1::2, 2], ids[2::7, 1] = -1, 16, -1, 2**32 + 1
    arguments["weights"][(ids < 0) | (ids > 15)] = arguments["x"][0] = math.nan
    arguments["gate_up"][15] = arguments["down"][15] = math.nan
    return arguments | {"ids": ids}


def _one_busy_expert(draw: Draw) -> Arguments:
    """Some tokens name it twice."""
    arguments = mixture(draw, 300, 2, 6, 64, 48)
    arguments["ids"][:, 0] = 4
    return arguments


def _padded(draw: Draw, tokens: int) -> Arguments:
    arguments = mixture(draw, tokens, 2, 5, 70, 45, "residual")
    narrowed = {name: arguments[name][:, 3:] for name in ("x", "residual", "down")}
    return arguments | narrowed | {"gate_up": arguments["gate_up"][..., 3:]}


def _packed(draw: Draw, layout: str, experts: int, rows: int, columns: int) -> torch.Tensor:
    return quantized.packed(draw, layout, experts * rows, columns).unflatten(0, (experts, -1))


def packed_gate_up(draw: Draw, layout: str, tokens: int, *extras: str) -> Arguments:
    on_steps = quantized.product(draw, layout, tokens, 16, 256, *extras)
    packed = {"gate_up": _packed(draw, layout, 6, 96, 256), "gate_up_layout": layout}
    return mixture(draw, tokens, 2, 6, 256, 48) | packed | {name: on_steps[name] for name in ("x", *extras)}


def _packed_unlike(draw: Draw, tokens: int, gate_layout: str, up_layout: str | None) -> Arguments:
    arguments = with_up_apart(draw, packed_gate_up, gate_layout, tokens)
    up = _packed(draw, up_layout, 6, 48, 256) if up_layout else draw.normal(6, 48, 256, std=1 / 16)
    return arguments | {"up": up, "up_layout": up_layout}


def _packed_in_act_order(draw: Draw, tokens: int) -> Arguments:
    """Each order keeps the blocks of x together, so that they stay on their steps."""
    blocks, within = _orders(draw, 6, 256 // BLOCK), _orders(draw, 6, BLOCK)
    order = (blocks[:, :, None] * BLOCK + within[:, None]).flatten(1)
    return packed_gate_up(draw, _LAYOUTS[0], tokens) | {"gate_up_order": order}


def packed_down(draw: Draw, layout: str, tokens: int, spare_columns: int = 16) -> Arguments:
    """Each expert hands on blocks of x, rotated and scaled by a power of two. So they stay on their 256 steps."""
    experts, inner = 5, 256
    arguments = mixture(draw, tokens, 2, experts, inner + spare_columns, inner, "residual", activation="relu")
    arguments["x"][:, :inner], arguments["x"][:, -1] = quantized.product(draw, layout, tokens, 16, inner)["x"], 1
    for expert, (gate, up) in enumerate(arguments["gate_up"].zero_().unflatten(1, (2, inner))):
        gate[:, -1], up[:, :inner] = 2.0 ** (expert - 2), torch.eye(inner).roll(expert * BLOCK, 0)
    return arguments | {"down": _packed(draw, layout, experts, inner + spare_columns, inner), "down_layout": layout}


def _both_packed(draw: Draw, layout: str, tokens: int) -> Arguments:
    """Powers of two are exact in int4."""
    arguments = packed_down(draw, layout, tokens, 2 * BLOCK)
    arguments["x"][:, -2 * BLOCK : -1] = 0
    return _with_gate_up_in(rounding.layout_for("int4", BLOCK), arguments)


def _with_gate_up_in(layout: Layout, arguments: Arguments) -> Arguments:
    stack = torch.stack([rounding.round_to(layout, matrix).pack() for matrix in arguments["gate_up"]])
    return arguments | {"gate_up": stack, "gate_up_layout": str(layout)}


def eight_bit(draw: Draw, layout: str, activations: str, tokens: int) -> Arguments:
    """Rounding changes neither x nor what the experts hand on. They get unequal shares, and some ids name none."""
    arguments = packed_down(draw, layout, tokens, 4 * BLOCK)
    levels = quantized.eight_bit(draw, layout, activations, tokens, 16, 256)["x"]
    gates = 2 ** levels.abs().amax(1, keepdim=True).log2().floor() / 4
    arguments["x"] = torch.cat([levels, levels.new_zeros(tokens, 4 * BLOCK - 1), gates], 1)
    arguments["ids"] = (draw.uniform(tokens, 2) ** 2 * 6).int()
    arguments["down_bias"] = draw.normal(len(arguments["down"]), arguments["x"].shape[1], std=0.5)
    return _with_gate_up_in(Layout.parse(layout), arguments) | {"activations": activations}


def _packed_down_with_bias(draw: Draw, tokens: int) -> Arguments:
    arguments = with_biases(draw, packed_down, _LAYOUTS[0], tokens)
    del arguments["gate_up_bias"]  # it would move the hidden rows off their steps
    return arguments


_ROUTE, _MIX, _ALL = "top_k_softmax", "mixture_of_experts", ("residual", "norm_weight")
_LAYOUTS = ("int4-g32-f16", "uint4-g256-f16-s32", "int6-g256-f16-s16", "int8-g32-f16", "fp8-g128-f32")

_SIGMOID, _EVERY_TENSOR = "top_k_sigmoid", (with_biases, in_act_order, with_up_apart, mixture)
_CLAMPED: dict[str, Any] = {"activation": "clamped_swiglu", "alpha": 1.3, "limit": 0.9}

CASES = [
    builtin(_ROUTE, "2 of 8, scaled", scaled_routing, 5, 8, 2),
    builtin(_ROUTE, "2 of 8", routing, 5, 8, 2),
    builtin(_ROUTE, "float32 scales", scaled_routing, 3, 70, 35, in_float32=True, renormalize=False),
    builtin(_ROUTE, "8 of 128, one token", routing, 1, 128, 8),
    builtin(_ROUTE, "10 of 512, not renormalized", routing, 67, 512, 10, renormalize=False),
    builtin(_ROUTE, "all of 5", routing, 3, 5, 5),
    builtin(_ROUTE, "1 of 4096", routing, 3, 4096, 1, renormalize=False),
    builtin(_ROUTE, "far apart", routing, 6, 60, 4, 3000),
    builtin(_ROUTE, "ties and both zeros", _ties),
    builtin(_ROUTE, "NaN and infinities", _not_finite),
    builtin(_ROUTE, "padded rows", lambda draw: {"logits": draw.normal(6, 40)[:, 3:36], "top_k": 3}),
    builtin(_SIGMOID, "3 of 12 in groups", biased_routing, 5, 12, 3, groups=3, top_groups=2, scale=2.5),
    builtin(_SIGMOID, "8 of 256 in groups", biased_routing, 9, 256, 8, groups=8, top_groups=4),
    builtin(_SIGMOID, "4 of 64, one token", biased_routing, 1, 64, 4, mean=9, scale=1.8),
    builtin(_SIGMOID, "negative merits", biased_routing, 4, 64, 6, mean=-2, groups=32, top_groups=3),
    builtin(_SIGMOID, "40 of 1500, not renormalized", routing, 2, 1500, 40, 1, renormalize=False),
    builtin(_SIGMOID, "tied groups", _tied_groups),
    builtin(_SIGMOID, "NaN and infinities", _with, _not_finite, groups=4, top_groups=2),
    builtin(_MIX, "every tensor", *_EVERY_TENSOR, 3, 2, 4, 32, 24, *_ALL),
    builtin(_MIX, "every tensor, clamped, 21 tokens", *_EVERY_TENSOR, 21, 2, 4, 40, 18, *_ALL, **_CLAMPED),
    *(builtin(_MIX, f"clamped, {n} tokens", with_biases, mixture, n, 2, 4, 64, 40, *_ALL, **_CLAMPED) for n in (1, 21)),
    builtin(_MIX, "act-order with ids of no expert", in_act_order, _stray_ids, 9),
    builtin(_MIX, "everything fused", mixture, 3, 2, 4, 32, 24, *_ALL, activation="gelu", eps=0.5),
    *(builtin(_MIX, f"8 of 32, {count} tokens", mixture, count, 8, 32, 256, 96, *_ALL) for count in (1, 2, 9, 70)),
    builtin(_MIX, "many rows for each expert", mixture, 700, 2, 4, 192, 160, *_ALL),
    builtin(_MIX, "300 experts", mixture, 90, 10, 300, 32, 16),
    builtin(_MIX, "one expert", mixture, 20, 1, 1, 64, 40),
    builtin(_MIX, "long rows", mixture, 1, 2, 3, 1100, 1500, "norm_weight"),
    *(builtin(_MIX, f"float32 norm, {n} tokens", float32_norms, mixture, n, 2, 4, 64, 32, *_ALL) for n in (1, 40)),
    builtin(_MIX, "one busy expert", _one_busy_expert),
    *(builtin(_MIX, f"int64 ids, {count} tokens", _as_transformers_calls, count) for count in (1, 21)),
    *(builtin(_MIX, f"ids of no expert, {count} tokens", _stray_ids, count) for count in (2, 40)),
    *(builtin(_MIX, f"odd and padded, {count} tokens", _padded, count) for count in (1, 19)),
    *(
        builtin(_MIX, f"{part} in {layout}, {count} tokens", build, layout, count)
        for part, build in (("gate_up", packed_gate_up), ("down", packed_down))
        for layout in _LAYOUTS
        for count in (1, 23)
    ),
    *(
        case
        for n in (1, 23)
        for case in (
            builtin(_MIX, f"packed gate_up with biases, {n} tokens", with_biases, packed_gate_up, _LAYOUTS[0], n),
            builtin(_MIX, f"packed down with a bias, {n} tokens", _packed_down_with_bias, n),
            builtin(_MIX, f"packed in act-order, {n} tokens", _packed_in_act_order, n),
            builtin(_MIX, f"gate and up packed unlike, {n} tokens", _packed_unlike, n, *_LAYOUTS[1:3]),
        )
    ),
    builtin(_MIX, "gate_up in MXFP4, 1 token", packed_gate_up, "mxfp4-g64-s32", 1),
    builtin(_MIX, "down in NVFP4, 9 tokens", packed_down, "nvfp4-g256-f32-s16", 9),
    builtin(_MIX, "both packed", _both_packed, "mxfp4-g64-s32", 23),
    builtin(_MIX, "many rows, fp8 by fp8", eight_bit, "fp8-g128-f32", "fp8", 130),
    builtin(_MIX, "many rows, int4 by int8", eight_bit, "int4-g128-f16", "int8", 500),
    builtin(_MIX, "packed gates and float ups", _packed_unlike, 23, _LAYOUTS[0], None),
    builtin(_MIX, "packed down, many rows for each expert", packed_down, _LAYOUTS[0], 1500),
    *(builtin(_MIX, f"packed, normed, {n} tokens", packed_gate_up, _LAYOUTS[0], n, "norm_weight") for n in (1, 300)),
]
