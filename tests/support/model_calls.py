"""The op calls of public models, on tensors that are never filled. For plans and compilations."""

import itertools

import torch

import torch_ferrum as ferrum
from benchmarks.shapes import SHAPES
from torch_ferrum.quant.heads import SCALE_BYTES
from torch_ferrum.quant.layout import TILE, Layout
from torch_ferrum.testing import CASES

BF16, F32 = torch.bfloat16, torch.float32
LLAMA, SMOL, QWEN_MOE, QWEN_HYBRID = (
    SHAPES[name] for name in ("llama-8b", "smollm2-135m", "qwen3-30b-a3b", "qwen3.5-9b")
)
PROMPT, CONTEXT, PAGE = 2048, 4096, 16
USUAL_LAYOUT, LARGEST_LAYOUT = "int4-g32-f16", "uint8-g128-f32"


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def indices(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def boundaries(sequences, each):
    return torch.arange(sequences + 1, dtype=torch.int32) * each


def packed(name, *stack, n, k):
    layout = Layout.parse(name)
    return empty(*stack, n // TILE, k // layout.group, layout.record_bytes, dtype=torch.uint8)


def attention():
    """Heads of 64, 96, 128 and 256."""
    for shape, dtype in [*((each, BF16) for each in (SMOL, SHAPES["phi-3-mini"], LLAMA, QWEN_HYBRID)), (LLAMA, F32)]:
        _dense_attention(shape, dtype)
        _paged_attention(shape, dtype, int8=False)
    _paged_attention(LLAMA, BF16, int8=True)
    q, kv = empty(1, LLAMA.heads, PROMPT, 128), empty(1, LLAMA.kv_heads, PROMPT, 128)
    for mask in (empty(1, 1, PROMPT, PROMPT, dtype=torch.bool), empty(1, 1, PROMPT, PROMPT)):
        ferrum.flash_attention(q, kv, kv, mask=mask)
    q, kv, starts = q[0].transpose(0, 1).contiguous(), kv[0].transpose(0, 1).contiguous(), boundaries(4, PROMPT // 4)
    ferrum.varlen_attention(q, kv, kv, starts, starts, causal=True)
    lse = empty(PROMPT, LLAMA.heads, dtype=F32)
    ferrum.merge_attention(q, lse, q, lse)


def _dense_attention(shape, dtype):
    kv = empty(1, shape.kv_heads, CONTEXT, shape.head_size, dtype=dtype)
    for queries in (1, PROMPT):
        ferrum.flash_attention(empty(1, shape.heads, queries, shape.head_size, dtype=dtype), kv, kv, causal=True)


def _paged_attention(shape, dtype, int8):
    size, pages = shape.head_size, CONTEXT // PAGE
    stored = (size + SCALE_BYTES, torch.int8) if int8 else (size, dtype)
    caches = [empty(pages, PAGE, shape.kv_heads, stored[0], dtype=stored[1]) for _ in "kv"]
    q = empty(PROMPT, shape.heads, size, dtype=dtype)
    ferrum.paged_attention(q, *caches, indices(1, pages), boundaries(1, PROMPT), indices(1) + CONTEXT)
    qkv = empty(4, shape.heads + 2 * shape.kv_heads, size, dtype=dtype)
    ferrum.decode_attention(qkv, empty(CONTEXT, size, dtype=F32), *caches, indices(4, pages), indices(4) + CONTEXT)


def products():
    """A layer's MLP, whose first product has a norm and a gate, and whose second has a residual."""
    for rows in (1, 4, 16, 64, PROMPT):
        _mlp(LLAMA, rows, BF16)
    for rows in (1, 8, 64, 256):
        _mlp(SMOL, rows, BF16 if rows > 1 else F32)
    _mlp(LLAMA, 64, F32)
    _mlp(SHAPES["qwen3-0.6b"], 32, BF16)  # in clusters of four, on Hopper
    for layout, rows in [*itertools.product([USUAL_LAYOUT], (1, 16, 256)), (LARGEST_LAYOUT, 64), (LARGEST_LAYOUT, 256)]:
        _mlp(SHAPES["qwen3-0.6b"], rows, BF16, layout)
    for rows in (16, 64, PROMPT):
        _mlp(LLAMA, rows, BF16, "fp8-g256-f32", "fp8")
    (experts, used), hidden, inner = QWEN_MOE.experts, QWEN_MOE.hidden, QWEN_MOE.intermediate
    for tokens, layout in [*itertools.product((1, 64, PROMPT), (None, USUAL_LAYOUT)), (256, LARGEST_LAYOUT)]:
        sizes = ((2 * inner, hidden), (hidden, inner))
        stacks = [packed(layout, experts, n=n, k=k) if layout else empty(experts, n, k) for n, k in sizes]
        routing = (indices(tokens, used), empty(tokens, used, dtype=F32))
        ferrum.mixture_of_experts(empty(tokens, hidden), *routing, *stacks, gate_up_layout=layout, down_layout=layout)


def _mlp(shape, rows, dtype, layout=None, activations="float"):
    first = {"activation": "silu", "gated": True, "norm_weight": empty(shape.hidden, dtype=dtype)}
    second = {"residual": empty(rows, shape.hidden, dtype=dtype)}
    for (n, k), fused in zip(shape.projections[2:], (first, second), strict=True):
        x = empty(rows, k, dtype=dtype)
        if layout:
            weight = packed(layout, n=n, k=k)
            ferrum.quantized_gemm(x, weight, layout, n, constant_weight=True, activations=activations, **fused)
        else:
            ferrum.gemm(x, empty(n, k, dtype=dtype), constant_weight=True, **fused)


def others():
    """The ops whose shared memory grows with a model's sizes, and then the kit's first case of every other op."""
    heads, size = QWEN_HYBRID.recurrent_heads, 128
    for dtype in (BF16, F32):
        keys, gates = empty(PROMPT, 16, size, dtype=dtype), empty(PROMPT, heads, dtype=dtype)
        inputs = (keys, keys, empty(PROMPT, heads, size, dtype=dtype), gates, gates, *empty(2, heads, dtype=F32))
        batch = (indices(1), indices(1) + PROMPT, boundaries(1, PROMPT))
        ferrum.gated_delta_rule(*inputs, empty(1, heads, size, size, dtype=F32), *batch)
        ferrum.conv(empty(8, 256, 56, 56, dtype=dtype), empty(256, 256, 3, 3, dtype=dtype), padding=1)
    logits = empty(4, QWEN_HYBRID.vocabulary)
    ferrum.argmax(logits)
    ferrum.sample(logits, torch.zeros(4, dtype=torch.int64), top_k=indices(4), top_p=torch.ones(4))
    ferrum.softmax(logits)
    ferrum.logsumexp(logits)
    for case in {case.op: case for case in reversed(CASES) if BF16 in case.dtypes}.values():
        if "attention" not in case.op and not case.op.startswith(("gemm", "quantized_gemm", "mixture_of_experts")):
            case.function(**case.arguments(BF16))
