"""Layouts and sizes that every op must take."""

import dataclasses
import itertools

import pytest
import torch
from proving import (
    SAMPLES,
    assert_near,
    each_backend,
    each_op,
    inputs,
    named,
    needs_gpu,
    prove,
    run,
    tensors_of,
    with_tensors,
)

import torch_ferrum as ferrum
from torch_ferrum.ops import backends
from torch_ferrum.ops.capture import compile_ahead
from torch_ferrum.testing import Draw, builtin, check_all
from torch_ferrum.testing.cases import (
    activation,
    attention,
    experts,
    gemm,
    hyper_connections,
    indexer,
    inplace,
    kv_cache,
    latent,
    movement,
    norm,
    paged,
    recurrent,
    rope,
    sampling,
)

NORMS = ("rms_norm", "fused_add_rms_norm", "rms_norm_add", "layer_norm", "softmax")
HEAD_OPS = ("qk_norm_rope", "kv_cache_append", "flash_attention", "paged_attention", "decode_attention")
HEAD_OPS += ("qkv_append", "varlen_attention.lse", "merge_attention")
ROUTED = [builtin("mixture_of_experts", f"{n} tokens", experts.mixture, n, 3, 6, 32, 16, "residual") for n in (2, 9)]
RECURRENT = [
    builtin(op, name, build, sequences, *sizes)
    for op, build, *sizes in [
        ("causal_conv1d", recurrent.convolution, 32),
        ("gated_delta_rule", recurrent.delta, 2, 4, 16, 16),
    ]
    for name, sequences in [("prefill", [(3, 3), (1, 9), (5, 11), (2, 4)]), ("decode", [(1, 9)] * 4)]
]


def transposed(tensor):
    return torch.empty_permuted(tensor.shape, list(range(tensor.dim()))[::-1], dtype=tensor.dtype).copy_(tensor)


def stepped(tensor):
    return torch.stack([tensor, tensor], dim=-1)[..., 1]


def padded(tensor):
    wider = tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] + 3)
    return wider[..., 1:-2].copy_(tensor)


def misaligned(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@each_op
@each_backend
@pytest.mark.parametrize("layout", [transposed, stepped, padded])
def test_strided_views(op, layout, backend):
    prove(with_tensors(SAMPLES[op], lambda name, tensor: layout(tensor)), backend)


@each_op
@each_backend
def test_expanded_views(op, backend):
    case = SAMPLES[op]

    def expanded(name, tensor):
        return (
            tensor
            if name in case.mutates or not tensor.is_floating_point()
            else tensor[:1].nan_to_num().expand_as(tensor)
        )

    prove(with_tensors(case, expanded), backend)


@each_backend
@pytest.mark.parametrize(
    "case",
    [
        builtin("gemm.out", "", gemm.product, (1, 1), 48, 32, "bias", "residual", "out"),
        builtin("gemm", "", gemm.product, 40, 48, 1),
        builtin("rms_norm", "", norm.rows, "rms_norm", 1, 64),
        builtin("add_inplace", "", inplace.added, (9, 1, 5), (1, 5)),
        builtin("flash_attention", "", attention.attended, 1, 1, 1, 1, 9, 32),
        builtin("varlen_attention.lse", "", attention.packed, [(1, 1)], 1, 1, 32),
        builtin("merge_attention", "", attention.halves, 1, 1, 1, 32),
        builtin("kv_cache_append", "", kv_cache.appended, 1, 1, 1, 32),
        builtin("decode_attention", "", paged.decoded, [9], 2, 1, 32),
        builtin("mixture_of_experts", "", experts.mixture, 1, 1, 1, 48, 1, "residual"),
        builtin("causal_conv1d", "", recurrent.convolution, [(1, 9)], 40, 2),
        builtin("gated_delta_rule", "", recurrent.delta, [(1, 9)], 1, 1, 16, 40),
        builtin("sample", "", sampling.sampled, 1, 50, *sampling.ALL),
    ],
    ids=lambda case: case.op,
)
def test_any_stride_on_a_dimension_of_size_one(case, backend):
    def odd_strides(name, tensor):
        strides = [
            2**33 + 1 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        ]
        return tensor.as_strided(tensor.shape, strides)

    prove(with_tensors(case, odd_strides), backend)


# Widths that allow the widest vector loads.
ALIGNED = [
    builtin("embedding_lookup", "", movement.lookup, 20, 64, 4),
    builtin("copy_slice", "", movement.copied, 0, 16, 512),
    builtin("scale_inplace", "", inplace.scaled, 4, 256),
    builtin("add_inplace", "", inplace.added, (4, 256), (256,)),
    *(builtin(op, "", activation.values, 4, 256) for op in ("gelu", "gated_activation")),
    *(builtin(op, "", norm.rows, op, 4, 256) for op in NORMS),
    *(
        builtin("gemm.out", f"{rows} rows", gemm.product, rows, 32, 32, "bias", "residual", "out")
        for rows in (1, 8, 256)
    ),
    *(SAMPLES[op] for op in HEAD_OPS),
    builtin("gated_rms_norm", "", norm.gated_heads, 4, 256, size=64),
    *ROUTED,
    *RECURRENT,
    builtin("logsumexp", "", norm.rows, "logsumexp", 4, 256),
    builtin("argmax", "", sampling.logits, 2, 512),
    builtin("sample", "", sampling.sampled, 2, 512, *sampling.ALL),
]


@each_backend
@pytest.mark.parametrize("case", ALIGNED, ids=str)
def test_misaligned_after_aligned(case, backend):
    def aligned_first(**arguments):
        case.function(**arguments | {name: tensor.clone() for name, tensor in tensors_of(arguments).items()})
        return case.function(**arguments)

    shifted = with_tensors(case, lambda name, tensor: misaligned(tensor))
    prove(dataclasses.replace(shifted, function=aligned_first), backend)


EMPTY = [
    builtin("embedding_lookup", "no ids", movement.lookup, 5, 8, 0, 3),
    builtin("embedding_lookup", "no width", movement.lookup, 5, 0, 3),
    builtin("scale_inplace", "", inplace.scaled, 0, 8),
    builtin("add_inplace", "", inplace.added, (0, 8), (8,)),
    *(
        builtin(op, f"{shape}", activation.values, *shape)
        for op in ("gelu", "gated_activation")
        for shape in ([0, 8], [3, 0])
    ),
    *(builtin(op, f"{shape}", norm.rows, op, *shape) for op in NORMS for shape in ([0, 8], [3, 0])),
    builtin("gemm", "no rows", gemm.product, (2, 0), 8, 8, "bias", "residual"),
    builtin("gemm", "no columns", gemm.product, 3, 0, 8, "bias"),
    builtin("gemm.out", "", gemm.product, 0, 8, 8, "out"),
    builtin("qk_norm_rope", "", rope.rotated, 0, 2, 1, 8),
    builtin("qkv_append", "", rope.rotated_and_appended, 0, 2, 1, 8),
    builtin("kv_cache_append", "", kv_cache.appended, 0, 4, 1, 8),
    builtin("flash_attention", "no batch", attention.attended, 0, 2, 1, 3, 3, 8),
    builtin("flash_attention", "no queries", attention.attended, 1, 2, 1, 0, 3, 8),
    builtin("varlen_attention.lse", "", attention.packed, [(0, 5)], 2, 1, 8),
    builtin("merge_attention", "", attention.halves, 0, 2, 8),
    builtin("paged_attention", "", paged.paged, [(0, 5)], 2, 1, 8),
    builtin("decode_attention", "", paged.decoded, [], 2, 1, 8),
    builtin("gated_rms_norm", "", norm.gated_heads, 0, 8, size=4),
    *(builtin(op, "", experts.routing, 0, 8, 2) for op in ("top_k_softmax", "top_k_sigmoid")),
    builtin("mixture_of_experts", "", experts.mixture, 0, 2, 4, 8, 8, "residual"),
    builtin("causal_conv1d", "", recurrent.convolution, [(0, 5)], 8),
    builtin("gated_delta_rule", "", recurrent.delta, [(0, 5)], 1, 2, 8, 8),
    builtin("head_gemm", "", latent.by_head, 0, 2, 8, 8),
    builtin("latent_append", "", latent.appended, 0, 2, 8, 4),
    builtin("indexer_append", "", indexer.appended, [(0, 5)], 2, 8, 4),
    builtin("indexer_select", "", indexer.selected, [(0, 5)], 2, 8, 4),
    builtin("inject_rms_norm", "", hyper_connections.injected, 0, 2, 8),
    builtin("mix_streams", "", hyper_connections.mixed, 0, 2, 8),
    builtin("logsumexp", "", norm.rows, "logsumexp", 0, 8),
    builtin("argmax", "", sampling.logits, 0, 8),
    builtin("sample", "", sampling.sampled, 0, 8, *sampling.ALL),
]


@pytest.mark.parametrize("case", EMPTY, ids=str)
def test_empty_input_reaches_no_back_end(case, device, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(backends, "module", None)
        prove(case, device.type)
    prove(SAMPLES[case.op], device.type)


FAR = 3 * 2**30
STRIDE_STEP = 2**22
"""Far strides are multiples of this, which leaves room for all the arguments between them."""


def spread(arguments, names, axis, memory):
    """Moves the named tensors into `memory`, with a stride along `axis` that reaches past 2 ** 31 elements."""
    moved = {}
    for index, name in enumerate(names):
        tensor = arguments[name]
        if tensor.dim() >= 2 and tensor.itemsize <= 2 and axis < tensor.dim() and tensor.shape[axis] > 1:
            strides = list(tensor.stride())
            strides[axis] = FAR // (tensor.shape[axis] - 1) // STRIDE_STEP * STRIDE_STEP
            moved[name] = memory.view(tensor.dtype).as_strided(tensor.shape, strides, index * 2**17 // tensor.itemsize)
            moved[name].copy_(tensor)
    return arguments | moved if moved else None


FAR_CASES = [
    *(SAMPLES[op] for op in ("embedding_lookup", "copy_slice", "scale_inplace", "add_inplace", "sample")),
    *(SAMPLES[op] for op in HEAD_OPS),
    *(builtin("gemm.out", f"{rows} rows", gemm.product, rows, 48, 32, "residual", "out") for rows in (1, 3, 70, 256)),
    *(builtin(op, "", norm.rows, op, 3, 37) for op in NORMS),
    *(builtin(op, "", activation.values, 3, 38) for op in ("gelu", "gated_activation")),
    *(SAMPLES[op] for op in ("softcap", "gated_activation", "gated_rms_norm", "top_k_softmax", "top_k_sigmoid")),
    *(SAMPLES[op] for op in ("head_gemm", "latent_append", "indexer_append", "indexer_select", "inject_rms_norm")),
    *ROUTED,
    *RECURRENT,
    builtin("logsumexp", "", norm.rows, "logsumexp", 3, 37),
    builtin("argmax", "", sampling.logits, 3, 37),
]


def far_calls(device, memory):
    """Read and written arguments take turns, since one inside the span of a written one would be copied.

    So do written ones of unlike shapes, which cannot be shown to miss each other.
    """
    for case in FAR_CASES:
        shapes = {name: tensor.shape for name, tensor in tensors_of(case.arguments(torch.float16)).items()}
        read = [name for name in shapes if name not in case.mutates]
        written = [[*names] for _, names in itertools.groupby(case.mutates, shapes.get)]
        for names, axis in itertools.product((read, *written), range(3)):
            if arguments := spread(inputs(case, device), names, axis, memory):
                yield f"{case}, axis {axis} of {names}", case, arguments


@each_backend
def test_offsets_past_32_bits(backend):
    """One test, so that only one process needs the memory. On the CPU, nearly all of it stays untouched."""
    device = backend.device
    memory = torch.empty(FAR + STRIDE_STEP, dtype=torch.float16, device=device)
    with backend.active():
        with compile_ahead(device):
            for _, case, arguments in far_calls(device, memory):
                case.function(**arguments)
        for label, case, arguments in far_calls(device, memory):
            assert_near(
                run(case, arguments), run(case, inputs(case, device)), lambda text, label=label: f"{label}: {text}"
            )
        ends = memory[:9], memory[-9:]
        ends[0].copy_(torch.arange(9))
        ferrum.copy_slice(memory, 0, memory, len(memory) - 9, 9)
        assert ends[1].tolist() == list(range(9))
    del memory, ends, arguments
    ferrum.memory.empty(device)


@needs_gpu
def test_outputs_past_32_bits():
    rows, draw = 2**19 + 2, Draw(torch.float16)
    row, weight, ids = (
        draw.normal(1, 4096).cuda(),
        draw.normal(4096, 16).cuda(),
        torch.zeros(1, dtype=torch.int64).cuda(),
    )
    calls = {
        "embedding_lookup": lambda count: ferrum.embedding_lookup(row, ids.expand(count)),
        "gelu": lambda count: ferrum.gelu(row.expand(count, -1)),
        "rms_norm": lambda count: ferrum.rms_norm(row.expand(count, -1), None),
        "gemm": lambda count: ferrum.gemm(row[:, :16].repeat(count, 1), weight),
    }
    for name, call in calls.items():
        output, expected = call(rows), call(2)
        ferrum.scale_inplace(output, -1.0)
        assert_near(output[-2:].clone(), -expected, lambda text, name=name: f"{name}: {text}")
        del output
    ferrum.memory.empty()


@pytest.mark.parametrize(
    ("op", "name"),
    [
        *(("gemm", f"odd and fused, {rows} rows") for rows in (1, 20, 520)),
        *(("gemm", f"residual, {rows} rows") for rows in (1, 16, 640)),
        ("flash_attention", "long prefill"),
        ("flash_attention", "decode, long context"),
        ("varlen_attention", "mixed and long"),
        ("paged_attention.lse", "sinks, decode, long context"),
        ("paged_attention", "mixed and long"),
        ("paged_attention", "decode, long context"),
        ("decode_attention", "long context"),
        ("rms_norm", "many rows"),
        ("sample", "every setting among 50,257"),
    ],
)
def test_every_candidate(op, name, device):
    case = dataclasses.replace(named(op, name), dtypes=[torch.bfloat16])
    assert [str(each) for each in check_all([case], [device.type], candidates=True) if each.status != "passed"] == []
