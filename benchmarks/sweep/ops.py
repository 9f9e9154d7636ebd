"""Each op at a variant's dtype and size, with a peer named `torch`."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ferrum
from benchmarks.cases import attention, experts, gemm, latent, quantized, recurrent, rowwise, sampling
from benchmarks.cases.case import Case, Contender, Inputs, calling, close_to, random
from benchmarks.sweep.variants import Variant
from torch_ferrum.ops.rope import qk_norm_rope_reference
from torch_ferrum.quant.ggml import TYPES
from torch_ferrum.quant.packing import unpack
from torch_ferrum.testing import Draw
from torch_ferrum.testing.cases.quantized import packed

PEER = "torch"
SOFTCAP = 30.0


def case(name: str, make: Callable[[], Inputs], ours: Callable[..., Any], peer: Callable[..., Any]) -> Case:
    return Case(name, make, calling(ours), {PEER: calling(peer)}, close_to(peer), moved_bytes=0)


def _named(name: str, case: Case) -> Case:
    """A case of the kernel benchmarks, with only its first peer."""
    return replace(case, name=name, peers={PEER: next(iter(case.peers.values()))})


def _products(variant: Variant) -> Iterator[Case]:
    device, dtype = variant.device, variant.dtype
    n, k = variant.pick((32, 64), (960, 2560), (4096, 4096))
    few, many = variant.amount(1, 2, 4), variant.amount(5, 100, 400)
    yield _named("gemm-few-rows", gemm.product("", device, dtype, few, n, k, None))
    yield _named("gemm", gemm.product("", device, dtype, many, n, k, None))
    for form, rows in (("bias-gelu", many), ("residual", many), ("norm-gated", few)):
        yield _named(f"gemm-{form}", gemm.product("", device, dtype, rows, k, n, None, form))
    for type_name, rows in (("Q4_K", few), ("Q8_0", many), ("MXFP4", few), ("NVFP4", many), ("IQ2_S", few)):
        product = quantized.product(device, type_name, rows, n, max(k, 256), None, dtype)
        yield _named(f"quantized_gemm-{type_name}", product)


def _packed_lookup(variant: Variant) -> Case:
    """The peer holds the codes and the scales in a tensor each."""
    layout, rows, width = TYPES["Q8_0"].layout, 512, variant.pick(64, 1024, 4096)

    def make() -> Inputs:
        table = packed(Draw(variant.dtype), str(layout), rows, width).to(variant.device)
        return table, torch.randint(rows, (variant.amount(2, 256, 1024),), device=variant.device)

    def ours(table: Tensor, ids: Tensor) -> Tensor:
        return torch_ferrum.quantized_embedding_lookup(table, str(layout), rows, ids, variant.dtype)

    def in_torch(table: Tensor, ids: Tensor) -> Callable[[], Tensor]:
        fields = unpack(table, layout, rows)
        codes, scales = (fields.codes.int() - layout.middle).char().view(rows, -1, layout.group), fields.scales.float()
        return lambda: (codes[ids] * scales[ids]).flatten(1).to(variant.dtype)

    checker = close_to(lambda table, ids: unpack(table, layout, rows).dequantize()[ids])
    return Case("quantized_embedding_lookup", make, calling(ours), {PEER: in_torch}, checker, moved_bytes=0)


def _convolution(name: str, variant: Variant, x: tuple[int, ...], weight: tuple[int, ...], **options: int) -> Case:
    def make() -> Inputs:
        draw = functools.partial(random, variant.device, variant.dtype)
        return (
            draw(variant.amount(1, 1, 4), *x),
            draw(*weight, scale=torch.Size(weight[1:]).numel() ** -0.5),
            draw(weight[0]),
        )

    ours: Callable = functools.partial(torch_ferrum.conv, **options)  # type: ignore[arg-type]
    return case(name, make, ours, functools.partial(getattr(F, f"conv{len(x) - 1}d"), **options))


def _convolutions(variant: Variant) -> Iterator[Case]:
    wide, side = variant.pick((8, 8), (64, 28), (128, 56))
    yield _convolution("conv-1d", variant, (wide, side * side), (2 * wide, wide, 3), padding=1)
    yield _convolution("conv-2d", variant, (wide, side, side), (wide, wide, 3, 3), padding=1)
    yield _convolution("conv-2d-depthwise", variant, (wide, side, side), (wide, 1, 3, 3), padding=1, groups=wide)
    yield _convolution("conv-2d-patches", variant, (3, 4 * side, 4 * side), (3 * wide, 3, 16, 16), stride=16)
    yield _convolution("conv-3d", variant, (wide // 4, 8, side // 2, side // 2), (wide // 2, wide // 4, 3, 3, 3))


def _attend_to_pages(q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, context: int) -> Tensor:
    k, v = (cache[table].flatten(1, 2)[:, :context].transpose(1, 2) for cache in (k_cache, v_cache))
    return F.scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), k, v).flatten(1, 2)


def _as_flash_attn(*operands: Tensor) -> Tensor:
    q, k, v = (each.transpose(1, 2) for each in operands)
    return torch_ferrum.flash_attn.flash_attn_func(q, k, v, causal=True).transpose(1, 2)


def _capped_with_sinks(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = SOFTCAP * torch.tanh(q @ k.mT * (q.shape[3] ** -0.5 / SOFTCAP))
    scores.masked_fill_(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1), -torch.inf)
    return torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3).softmax(3)[..., :-1] @ v


def _attention(variant: Variant) -> Iterator[Case]:
    device, dtype = variant.device, variant.dtype
    heads = _, kv_heads, size = variant.pick((4, 2, 16), (9, 3, 64), (16, 4, 128))
    sdpa = calling(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    prefill = attention.prefill("", device, variant.amount(8, 200, 512), heads, dtype=dtype)
    yield replace(prefill, name="flash_attention", peers={PEER: sdpa})

    yield replace(prefill, name="flash_attention-flash_attn", ours=calling(_as_flash_attn), peers={PEER: sdpa})
    capped = functools.partial(torch_ferrum.flash_attention, causal=True, softcap=SOFTCAP)
    yield case(
        "flash_attention-sinks-softcap",
        lambda: (*prefill.make(), random(device, dtype, heads[0])),
        lambda q, k, v, sinks: capped(q, k, v, sinks=sinks),
        _capped_with_sinks,
    )

    lengths = [variant.amount(8, 200, 512) // part + 1 for part in (1, 7, 2)]
    yield _named("varlen_attention", attention.varlen("", device, lengths, heads, dtype))
    yield _named("merge_attention", attention.merge("", device, variant.amount(2, 200, 1024), heads, dtype))

    context = variant.amount(8, 500, 1000)
    decode = attention.decode("", device, variant.pick(1, 4, 16), context, heads, dtype=dtype)
    gathering = calling(lambda q, keys, values, table, *_: _attend_to_pages(q, keys, values, table, context))
    yield replace(decode, name="paged_attention", peers={PEER: gathering})

    def make() -> Inputs:
        q, *cached, _, lengths = decode.make()
        angles = random(device, torch.float32, context, size // 2)
        qkv = random(device, dtype, len(q), q.shape[1] + 2 * kv_heads, size)
        return qkv, torch.cat([angles.cos(), angles.sin()], 1), *cached, lengths

    def in_steps(qkv: Tensor, cos_sin: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        where = table[:, -1], (context - 1) % attention.PAGE
        q, keys[where], values[where] = qk_norm_rope_reference(
            qkv, lengths - 1, cos_sin, kv_heads, None, None, 0, False
        )
        return _attend_to_pages(q, keys, values, table, context)

    yield case("decode_attention", make, torch_ferrum.decode_attention, in_steps)


def _expert_by_expert(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Callable[[], Tensor]:
    """It is given each expert's tokens for free, since a graph could not wait for them."""
    chosen = {expert: (ids == expert).nonzero(as_tuple=True) for expert in ids.unique().tolist()}

    def run() -> Tensor:
        parts = x.new_empty((*ids.shape, x.shape[1]))
        for expert, (tokens, slots) in chosen.items():
            gate, up = F.linear(x[tokens], gate_up[expert]).chunk(2, 1)
            parts[tokens, slots] = F.linear(F.silu(gate) * up, down[expert])
        return (weights[:, None] @ parts)[:, 0]

    return run


def _mixture(name: str, variant: Variant, tokens: int) -> Case:
    count, top_k, width, inner = variant.pick((4, 2, 64, 32), (16, 4, 512, 256), (32, 4, 2048, 768))
    draw = functools.partial(random, variant.device, variant.dtype)

    def make() -> Inputs:
        weights, ids = draw(tokens, count).topk(top_k)
        stacks = (draw(count, n, k, scale=k**-0.5) for n, k in ((2 * inner, width), (width, inner)))
        return draw(tokens, width), ids, weights.softmax(1), *stacks

    peer: Contender = _expert_by_expert
    if variant.device.type == "cuda" and variant.dtype == torch.bfloat16:  # only then is the grouped product one kernel
        peer = calling(experts.grouped)
    checker = close_to(lambda *inputs: _expert_by_expert(*inputs)())
    return Case(name, make, calling(torch_ferrum.mixture_of_experts), {PEER: peer}, checker, moved_bytes=0)


def _recast(name: str, case: Case, dtype: torch.dtype) -> Case:
    """A case of the kernel benchmarks that knows only bfloat16."""
    return replace(
        _named(name, case), make=lambda: tuple(x.to(dtype) if x.dtype == torch.bfloat16 else x for x in case.make())
    )


def _hybrid_layers(variant: Variant) -> Iterator[Case]:
    device, few, many = variant.device, variant.amount(1, 2, 4), variant.amount(3, 32, 200)
    yield _mixture("mixture_of_experts-decode", variant, few)
    yield _mixture("mixture_of_experts-prefill", variant, many)
    for name, route in (("top_k_softmax", experts.routing), ("top_k_sigmoid", experts.sigmoid_routing)):
        yield _recast(name, route(device, many, variant.pick(8, 128, 128), 4), variant.dtype)
    yield _recast("gated_rms_norm", recurrent.gated_norm(device, many), variant.dtype)
    for name, build in (("causal_conv1d", recurrent.convolution), ("gated_delta_rule", recurrent.delta_rule)):
        yield _recast(f"{name}-decode", build(device, few, 1), variant.dtype)
        yield _recast(f"{name}-prefill", build(device, 1, many), variant.dtype)
    for each in latent.steps(device, many, variant.pick(16, 4096, 16384)):
        yield _recast(each.name.partition("/")[0], each, variant.dtype)


def cases(variant: Variant) -> Iterator[Case]:
    device, dtype = variant.device, variant.dtype
    yield from _attention(variant)
    yield from _products(variant)
    yield from _hybrid_layers(variant)
    yield _packed_lookup(variant)
    yield from _convolutions(variant)
    streaming = rowwise.streaming(device, variant.amount(2, 256, 1024), variant.pick(64, 1024, 4096), dtype)
    selection = sampling.selection(device, variant.amount(1, 4, 8), variant.pick(256, 49152, 128256), dtype)
    yield from (_named(each.name.partition("/")[0], each) for each in (*streaming, *selection))
