"""The ops that only stream memory, against plain torch. Names give rows x width."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ferrum
from benchmarks.cases.case import Case, Inputs, calling, close_to, random
from benchmarks.peers import flashinfer
from torch_ferrum.ops.registry import OPS

HEAD_SIZE, PAGE = 128, 16


def _leaving(function: Callable[..., Any], *written: int) -> Callable[..., Inputs]:
    """Makes an in-place op return the inputs that it wrote."""

    def run(*inputs: Tensor) -> Inputs:
        function(*inputs)
        return tuple(inputs[at] for at in written)

    return run


def _append(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    where = slots // PAGE, slots % PAGE
    k_cache[where], v_cache[where] = k, v


def streaming(device: torch.device, rows: int, width: int, dtype: torch.dtype = torch.bfloat16) -> Iterator[Case]:
    def inputs(*shapes: tuple[int, ...]) -> Callable[[], Inputs]:
        return lambda: tuple(random(device, dtype, *shape) for shape in shapes)

    def case(op: str, make: Callable[[], Inputs], passes: float, peer: Callable, ours: Callable | None = None) -> Case:
        contender = calling(ours or getattr(torch_ferrum, op))
        moved = int(passes * rows * width * dtype.itemsize)
        return Case(f"{op}/{rows}x{width}", make, contender, {"torch": calling(peer)}, close_to(peer), moved)

    def reference(op: str, **options: Any) -> Callable[..., Any]:
        return lambda *tensors: OPS[op].reference(*tensors, *options.values())

    def in_place(op: str, make: Callable[[], Inputs], passes: float, peer: Callable, ours: Callable, *at: int) -> Case:
        return case(op, make, passes, _leaving(peer, *at), _leaving(ours, *at))

    def shuffled(count: int) -> Tensor:
        return torch.randperm(count, device=device)[:rows]

    x, vector = (rows, width), (width,)
    add_norm = case("fused_add_rms_norm", inputs(x, x, vector), 4, reference("fused_add_rms_norm", eps=1e-6))
    add_norm = replace(add_norm, peers={**add_norm.peers, **flashinfer.offer(device, flashinfer.add_rms_norm)})
    judged = device.type == "cuda" and rows > 1
    yield replace(add_norm, target=1.05, against=[flashinfer.NAME]) if judged else add_norm
    yield case("rms_norm", inputs(x, vector), 2, reference("rms_norm", eps=1e-6))
    yield case("rms_norm_add", inputs(x, x, vector), 3, reference("rms_norm_add", eps=1e-6, scale=None))
    yield case("layer_norm", inputs(x, vector, vector), 2, reference("layer_norm", eps=1e-5))
    yield case("softmax", inputs(x), 2, reference("softmax"))
    yield case("logsumexp", inputs(x), 1, reference("logsumexp"))
    yield case("gelu", inputs(x), 2, F.gelu)
    yield case("softcap", inputs(x), 2, reference("softcap", limit=30.0), lambda x: torch_ferrum.softcap(x, 30.0))
    yield case("gated_activation", inputs(x), 1.5, reference("gated_activation", activation="silu"))
    yield case("embedding_lookup", lambda: (*inputs(x)(), shuffled(rows)), 2, reference("embedding_lookup"))

    def scale(x: Tensor) -> None:
        torch_ferrum.scale_inplace(x, -1.0)

    def copy(src: Tensor, dst: Tensor) -> None:
        torch_ferrum.copy_slice(src, 0, dst, 0, rows * width)

    yield in_place("scale_inplace", inputs(x), 2, lambda x: x.mul_(-1.0), scale, 0)
    yield in_place("add_inplace", inputs(x, x), 3, Tensor.add_, torch_ferrum.add_inplace, 0)
    yield in_place("copy_slice", inputs(x, x), 2, lambda src, dst: dst.copy_(src), copy, 1)

    size = min(HEAD_SIZE, width // 4)
    heads, kv_heads, pages = (rows, width // size, size), width // size // 4, -(-rows // PAGE)
    cache = (pages, PAGE, *heads[1:])
    yield in_place(
        "kv_cache_append",
        lambda: (*inputs(heads, heads, cache, cache)(), shuffled(pages * PAGE)),
        4,
        _append,
        torch_ferrum.kv_cache_append,
        2,
        3,
    )
    yield case(
        "qk_norm_rope",
        lambda: (*inputs(heads)(), shuffled(rows), random(device, torch.float32, rows, size)),
        2,
        reference("qk_norm_rope", kv_heads=kv_heads, q_norm=None, k_norm=None, eps=1e-6, interleaved=False),
        functools.partial(torch_ferrum.qk_norm_rope, kv_heads=kv_heads),
    )
    kv_cache = (pages, PAGE, kv_heads, size)

    def to_append() -> Inputs:
        qkv, *caches = inputs(heads, kv_cache, kv_cache)()
        return qkv, shuffled(rows), random(device, torch.float32, rows, size), *caches, shuffled(pages * PAGE)

    def in_steps(qkv: Tensor, positions: Tensor, cos_sin: Tensor, *caches_and_slots: Tensor) -> Tensor:
        q, k, v = OPS["qk_norm_rope"].reference(qkv, positions, cos_sin, kv_heads, None, None, 1e-6, False)
        _append(k, v, *caches_and_slots)
        return q

    yield case("qkv_append", to_append, 2, in_steps)


def cases(device: torch.device) -> Iterator[Case]:
    for rows in (16384 if device.type == "cuda" else 1024, 1):
        yield from streaming(device, rows, 4096)
