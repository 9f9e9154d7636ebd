"""Seeded random shapes, strides, offsets and dtypes, judged by the kit."""

import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from proving import each_backend, each_op, with_tensors

from torch_ferrum.ops.activation import ACTIVATIONS
from torch_ferrum.ops.checks import FLOATS, INDICES
from torch_ferrum.quant.layout import Layout
from torch_ferrum.testing import builtin, check
from torch_ferrum.testing.cases import (
    activation,
    attention,
    conv,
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
    quantized,
    recurrent,
    rope,
    sampling,
)

# A new shape can cost a GPU a compilation, and the interpreter is slow.
EXAMPLES = {"cpu": 25, "cuda": 4, "interpreter": 3, "metal_emulator": 8}


def random_case(op, pick):
    def number(low, high):
        return pick(st.integers(low, high))

    def one_of(*choices):
        return pick(st.sampled_from(choices))

    def some_of(*names):
        return [name for name in names if pick(st.booleans())]

    def shape():
        return [
            *pick(st.lists(st.integers(1, 5), max_size=2)),
            2 * number(4, 150) - (op != "gated_activation") * number(0, 1),
        ]

    def heads():
        kv_heads = number(1, 3)
        return kv_heads * number(1, 5), kv_heads

    def window():
        return {"window": pick(st.none() | st.integers(1, 50))}

    def lookahead():
        return {"lookahead": one_of(0, number(1, 50))}

    def sinks():
        return [attention.with_sinks] * number(0, 1)

    def scoring(size):
        return {"softcap": one_of(None, 2.0), "value_size": one_of(size, number(min(size, 8), size))}

    def pages():
        return {"block_size": number(1, 20), "index": one_of(*INDICES), **window()}

    def states():
        counts = pick(st.lists(one_of(st.just(1), st.integers(0, 70)), min_size=1, max_size=3))
        return [(count, count + one_of(0, 9)) for count in counts]

    def turn(size):
        heads = one_of({}, *rope.HEAD_OPTIONS.values())
        return {"turned": 2 * number(0, size // 2), "interleaved": pick(st.booleans()), **heads}

    size = number(16, 70)
    match op:
        case "embedding_lookup":
            return builtin(
                op, "", movement.lookup, number(1, 30), size, *shape()[:-1], index=one_of(*INDICES), exact=True
            )
        case "copy_slice":
            return builtin(op, "", movement.copied, number(0, 40), number(0, 40), number(0, 300), exact=True)
        case "scale_inplace":
            return builtin(op, "", inplace.scaled, *shape(), scale=number(-30, 30) / 7)
        case "add_inplace":
            full = shape()
            broadcast = [one_of(each, 1) for each in full[number(0, len(full)) :]]
            return builtin(op, "", inplace.added, full, broadcast, number(-30, 30) / 7)
        case "gelu":
            return builtin(op, "", activation.values, *shape())
        case "softcap":
            return builtin(op, "", activation.values, *shape(), limit=number(1, 60) / 2)
        case "gated_activation":
            return builtin(op, "", activation.values, *shape(), activation=one_of(*ACTIVATIONS))
        case "rms_norm" | "fused_add_rms_norm" | "rms_norm_add" | "layer_norm" | "softmax" | "logsumexp":
            return builtin(op, "", norm.rows, op, *shape())
        case "gemm" | "gemm.out":
            extras = some_of("bias", "residual", "norm_weight") + ["out"] * (op == "gemm.out")
            gated = pick(st.booleans())
            sizes = one_of(number(1, 17), number(1, 140)), size * (1 + gated), number(0, 200)
            return builtin(op, "", gemm.product, *sizes, *extras, activation=one_of(*ACTIVATIONS), gated=gated)
        case "conv":
            rank, groups = number(1, 3), one_of(1, 1, 3)
            taps, stride, padding, dilation = ([number(low, 3) for _ in range(rank)] for low in (1, 1, 0, 1))
            image = (number(1, 3), groups * number(1, 9), *(number(7, 60 // rank**2 + 1) for _ in range(rank)))
            steps = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
            return builtin(op, "", conv.convolved, image, groups * number(1, 20), tuple(taps), **steps)
        case "quantized_gemm" | "quantized_gemm.out":
            extras = some_of("bias", "residual", "norm_weight") + ["out"] * op.endswith(".out")
            layout, gated = one_of(*quantized.LAYOUTS), pick(st.booleans())
            depth = Layout.parse(layout).group * number(1, 5)
            sizes = one_of(1, number(1, 17), number(1, 140)), 32 * number(1, 5) if gated else size, depth
            options = {"activation": one_of(*ACTIVATIONS), "gated": gated}
            return builtin(op, "", quantized.product, layout, *sizes, *extras, **options)
        case "quantized_embedding_lookup":
            table = one_of(*quantized.LAYOUTS), number(1, 40), 256
            return builtin(op, "", quantized.lookup, *table, *shape()[:-1], index=one_of(*INDICES), exact=True)
        case "qk_norm_rope":
            return builtin(op, "", rope.rotated, number(1, 9), *heads(), size, *some_of(*rope.NORMS), **turn(size))
        case "qkv_append":
            sizes = number(1, 9), *heads(), size
            return builtin(op, "", rope.rotated_and_appended, *sizes, *some_of(*rope.NORMS), **turn(size))
        case "kv_cache_append":
            return builtin(op, "", kv_cache.appended, number(1, 30), number(1, 20), number(1, 3), size, exact=True)
        case "flash_attention" | "flash_attention.lse":
            mask = {"causal": True, **window()} if pick(st.booleans()) else {}
            sizes = number(1, 2), *heads(), number(1, 70), number(0, 140), size
            return builtin(op, "", *sinks(), attention.attended, *sizes, **mask, **scoring(size))
        case "varlen_attention" | "varlen_attention.lse":
            mask = {"causal": True, **window(), **lookahead()} if pick(st.booleans()) else {}
            sizes = [(number(0, 35), number(0, 90)) for _ in range(number(1, 4))], *heads(), size, number(0, 3)
            return builtin(op, "", *sinks(), attention.packed, *sizes, **mask, **scoring(size))
        case "merge_attention":
            return builtin(op, "", attention.halves, *(number(1, 5) for _ in range(number(2, 3))), size)
        case "paged_attention" | "paged_attention.lse":
            sequences = [(queries := number(0, 35), queries + number(0, 70)) for _ in range(number(1, 4))]
            sizes = sequences, *heads(), size, number(0, 3)
            return builtin(op, "", *sinks(), paged.paged, *sizes, **pages(), **lookahead(), **scoring(size))
        case "decode_attention":
            lengths = pick(st.lists(st.integers(0, 140), min_size=1, max_size=4))
            return builtin(
                op, "", paged.decoded, lengths, *heads(), size, *some_of(*rope.NORMS), **turn(size), **pages()
            )
        case "gated_rms_norm":
            return builtin(op, "", norm.gated_heads, *shape()[:-1], size * number(1, 5), size=size)
        case "top_k_softmax":
            return builtin(op, "", experts.routing, number(1, 9), size, number(1, 16), renormalize=pick(st.booleans()))
        case "top_k_sigmoid":
            groups, each = number(1, 9), number(2, 40)
            options = {"groups": groups, "top_groups": (kept := number(1, groups)), "renormalize": pick(st.booleans())}
            sizes = number(1, 9), groups * each, number(1, min(kept * each, 16))
            return builtin(op, "", experts.biased_routing, *sizes, **options)
        case "mixture_of_experts":
            sizes = one_of(1, number(1, 40)), number(1, 3), number(3, 9), size, number(8, 70)
            extras = some_of("residual", "norm_weight")
            forms = [
                form for form in (experts.with_biases, experts.in_act_order, experts.with_up_apart) if number(0, 1)
            ]
            gate = one_of(*ACTIVATIONS, "clamped_swiglu")
            return builtin(op, "", *forms, experts.mixture, *sizes, *extras, activation=gate, limit=1.0)
        case "causal_conv1d":
            options = {"index": one_of(*INDICES), "activation": one_of(*ACTIVATIONS)}
            return builtin(op, "", recurrent.convolution, states(), size, number(2, 8), **options)
        case "gated_delta_rule":
            key_heads = number(1, 2)
            sizes = key_heads, key_heads * number(1, 2), size, number(4, 40)
            return builtin(op, "", recurrent.delta, states(), *sizes, index=one_of(*INDICES))
        case "head_gemm":
            return builtin(
                op, "", latent.by_head, number(1, 80), number(1, 3), size, number(8, 90), one_of(False, True)
            )
        case "latent_append":
            sizes = number(1, 9), number(1, 6), size, 2 * number(4, 20), one_of(*INDICES)
            return builtin(op, "", latent.appended, *sizes, interleaved=pick(st.booleans()))
        case "indexer_append":
            sizes = number(1, 5), size, 2 * number(0, size // 2), number(1, 5)
            return builtin(op, "", indexer.appended, [(5, 7), *states()], *sizes, index=one_of(*INDICES))
        case "indexer_select":
            sizes = number(1, 5), size, number(1, 9), number(1, 5), number(0, 9)
            return builtin(op, "", indexer.selected, states(), *sizes, index=one_of(*INDICES))
        case "inject_rms_norm":
            return builtin(op, "", hyper_connections.injected, number(1, 9), number(1, 4), size, pick(st.booleans()))
        case "mix_streams":
            return builtin(op, "", hyper_connections.mixed, number(4, 9), number(2, 4), size, pick(st.booleans()))
        case "argmax":
            return builtin(op, "", sampling.logits, *shape(), levels=one_of(None, 9))
        case "sample":
            names = some_of(*sampling.ALL)
            names += ["seen"] * ("repetition_penalty" in names)
            return builtin(op, "", sampling.sampled, number(1, 9), number(1, 400), *names, levels=one_of(None, 9))
    pytest.fail(f"{op} has no random cases")


def in_random_layout(tensor, rng):
    """The same values behind any offset, with gaps and steps, and with the dimensions in any order."""
    order = list(range(tensor.dim()))
    if rng.random() < 0.3:
        rng.shuffle(order)
    strides, span = [0] * tensor.dim(), 1
    for axis in reversed(order):
        strides[axis] = span * rng.choice([1, 1, 1, 1, 2])
        span = strides[axis] * max(tensor.shape[axis], 1) + rng.choice([0, 0, 0, 1, 8])
    offset = rng.choice([0, 0, 1, 3, 8])
    return tensor.new_zeros(offset + span).as_strided(tensor.shape, strides, offset).copy_(tensor)


@each_op
@each_backend
def test_any_shape_layout_and_dtype(op, backend):
    @settings(
        max_examples=EXAMPLES[backend.name],
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink] if backend.name == "cpu" else [Phase.generate],
    )
    @given(st.data(), st.sampled_from(FLOATS), st.randoms(use_true_random=True), st.integers(0, 2**32))
    def holds(data, dtype, rng, seed):
        case = with_tensors(random_case(op, data.draw), lambda name, tensor: in_random_layout(tensor, rng))
        result = check(case, backend, dtype, seed)
        assume(result.status != "not run")
        assert result.status == "passed", str(result)

    holds()
