"""Plans the gated delta rule: prompts in chunks, and all else token by token."""

from typing import Any

import torch
import triton
from torch import Tensor

from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import Launch, Spec, bucket
from torch_ferrum.triton.common.language import COMPILED
from torch_ferrum.triton.recurrent import scan_hopper
from torch_ferrum.triton.recurrent.batch import count_tiles
from torch_ferrum.triton.recurrent.chunks import FACTORS, MATRICES, scan_chunks, solve_chunks
from torch_ferrum.triton.recurrent.tokens import delta_by_token
from torch_ferrum.triton.runtime.device import hardware
from torch_ferrum.triton.runtime.launcher import Kernel, in_aligned_rows

_CHUNK = 32
"""With 64 tokens or columns, Triton would use Hopper's wgmma. The ptxas of Triton 3.6 loses that instruction's
descriptors in the kernels that Triton makes of so many products."""
_SCANNED_AT_ONCE = 8
"""Prompts. Only the device knows how many there are, and programs for every sequence would take long just to end."""
_TOKEN_COLUMNS, _TOKEN_WARPS = 32, 2


def _scan_kernel(q: Spec, k: Spec, v: Spec, state: Spec, has_parts: bool) -> tuple[Any, int, dict[str, int]]:
    """The function, the columns of the state that a program holds, and its own arguments."""
    card, keys = hardware(q.device), max(bucket(q.shape[2]), 16)
    if q.dtype != torch.bfloat16 or keys > 128:  # more parts or keys take the registers of more warps
        return scan_chunks, 16, {"BLOCK": keys, "num_warps": 4, "STAGES": 1 + has_parts}
    has_whole_tiles = q.shape[2] == scan_hopper.KEYS.value and v.shape[2] % scan_hopper.VALUES.value == 0
    if card.capability == 90 and card.runs_gluon and has_whole_tiles and all(map(in_aligned_rows, (q, k, v))):
        return scan_hopper.scan_chunks_hopper, scan_hopper.VALUES.value, {"STATE_ROW": state.strides[2]}
    return scan_chunks, 32, {"BLOCK": min(keys, 32), "num_warps": 2, "STAGES": 1 + has_parts}


def gated_delta_rule(
    out: Spec,
    q: Spec,
    k: Spec,
    v: Spec,
    a: Spec,
    b: Spec,
    a_log: Spec,
    dt_bias: Spec,
    state: Spec,
    slots: Spec,
    seq_lens: Spec,
    cu_seqlens: Spec | None,
    accepted: Spec | None,
) -> Launch:
    (tokens, heads, value_size), (_, key_heads, key_size) = v.shape, q.shape
    keys, batch = max(bucket(key_size), 16), (slots, seq_lens, cu_seqlens)
    # Drafts are too short for chunks. Token by token, they also get the very sums of decoding.
    is_stepwise = slots.numel > 0 and (accepted is not None or is_batch_invariant())
    settings: dict[str, Any] = {
        **{"tokens": tokens, "sequences": slots.numel, "slot_count": state.shape[0]},
        **{"heads": heads, "gqa_group": heads // key_heads, "key_size": key_size, "value_size": value_size},
        **{"q_strides": q.strides[:2], "k_strides": k.strides[:2], "v_strides": v.strides[:2]},
        **{"a_stride": a.strides[0], "b_stride": b.strides[0], "state_strides": state.strides[:3]},
        **{"scale": key_size**-0.5, "STEPWISE": is_stepwise, "KEYS": keys},
    }

    def by_token(spans: int, prompts: Spec | None) -> Launch:
        programs = spans * heads * triton.cdiv(value_size, _TOKEN_COLUMNS)
        pointers = (out, prompts, q, k, v, a, b, a_log, dt_bias, state, *batch, accepted)
        tile = {"VALUES": _TOKEN_COLUMNS, "num_warps": _TOKEN_WARPS, "same_bits_in_variants": True}
        return Kernel(delta_by_token, programs, *pointers, **tile, **settings)

    if cu_seqlens is None or is_stepwise:
        step = by_token(slots.numel + (cu_seqlens is not None), None)
        return lambda out, *tensors: step(out, None, *tensors)

    in_two_parts = q.dtype != torch.float32 and COMPILED.value  # the interpreter multiplies bfloat16 wrongly
    part = torch.bfloat16 if in_two_parts else torch.float32
    settings["CHUNK"] = chunk = _CHUNK if keys <= 128 else _CHUNK // 2
    workspaces = (
        Spec.dense((1 + slots.numel,), torch.int32, q.device),
        Spec.dense((tokens, heads, MATRICES.value, chunk), part, q.device),
        Spec.dense((heads, FACTORS.value, tokens), torch.float32, q.device),
    )
    chunks, solved = count_tiles(tokens, slots, chunk) * heads, (out, *workspaces, q, k, a, b, a_log, dt_bias, *batch)
    solve = Kernel(solve_chunks, chunks, *solved, num_warps=1 if q.dtype == torch.bfloat16 else 4, **settings)
    function, columns, own = _scan_kernel(q, k, v, state, in_two_parts)
    programs = (heads * triton.cdiv(value_size, columns), min(slots.numel, _SCANNED_AT_ONCE))
    scan = Kernel(function, programs, out, *workspaces, q, k, v, state, *batch, VALUES=columns, **own, **settings)
    decode, has_sequences = by_token(slots.numel, workspaces[0]), slots.numel > 0

    def run(out: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> None:
        prompts, *solutions = (each.empty() for each in workspaces)
        a, b, a_log, dt_bias, state, *batch, _ = rest
        solve(out, prompts, *solutions, q, k, a, b, a_log, dt_bias, *batch)
        if has_sequences:
            scan(out, prompts, *solutions, q, k, v, state, *batch)
            decode(out, prompts, q, k, v, *rest)

    return run
