"""The steps of Qwen3.5-9B's linear attention beside transformers' own. Names give sequences x new tokens."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ferrum
from benchmarks.cases.case import Case, Inputs, calling, close_to, random

KEY_HEADS, HEADS, SIZE, TAPS, DTYPE = 16, 32, 128, 4, torch.bfloat16
CHANNELS = (2 * KEY_HEADS + HEADS) * SIZE


def _batch(device: torch.device, sequences: int, count: int) -> Inputs:
    """Each sequence has earlier tokens."""
    slots = torch.arange(sequences + 1, dtype=torch.int32, device=device)
    return slots[:-1], torch.full_like(slots[1:], count + 1), *([slots * count] if count > 1 else [])


def delta_rule(device: torch.device, sequences: int, count: int) -> Case:
    tokens = sequences * count

    def make() -> Inputs:
        shapes = ((KEY_HEADS, SIZE), (KEY_HEADS, SIZE), (HEADS, SIZE), (HEADS,), (HEADS,))
        decay = (torch.linspace(-6, 0, HEADS, device=device), random(device, torch.float32, HEADS))
        state = random(device, torch.float32, sequences, HEADS, SIZE, SIZE, scale=0.3)
        return (
            *(random(device, DTYPE, tokens, *each) for each in shapes),
            *decay,
            state,
            *_batch(device, sequences, count),
        )

    def plain(*inputs: Tensor) -> Tensor:
        from transformers.models.qwen3_5 import modeling_qwen3_5 as peer

        (q, k, v, a, b), (a_log, dt_bias, state) = (x.unflatten(0, (sequences, count)) for x in inputs[:5]), inputs[5:8]
        rule = peer.torch_chunk_gated_delta_rule if count > 1 else peer.torch_recurrent_gated_delta_rule
        q, k = (x.repeat_interleave(HEADS // KEY_HEADS, 2) for x in (q, k))
        gates = {"g": -a_log.exp() * F.softplus(a + dt_bias), "beta": b.sigmoid()}
        out, after = rule(q, k, v, **gates, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)
        state.copy_(after)
        return out.flatten(0, 1)

    moved = 2 * tokens * (CHANNELS + HEADS * SIZE) + 8 * sequences * HEADS * SIZE**2
    ours, peers = calling(torch_ferrum.gated_delta_rule), {"transformers": calling(plain)}
    return Case(f"delta-rule/{sequences}x{count}", make, ours, peers, close_to(plain), moved, target=2)


def convolution(device: torch.device, sequences: int, count: int) -> Case:
    def make() -> Inputs:
        shapes = ((sequences * count, CHANNELS), (CHANNELS, TAPS), (sequences, TAPS - 1, CHANNELS))
        return *(random(device, DTYPE, *each) for each in shapes), *_batch(device, sequences, count)

    def plain(x: Tensor, weight: Tensor, state: Tensor, *batch: Tensor) -> Tensor:
        inputs = torch.cat([state, x.unflatten(0, (sequences, count))], 1)
        state.copy_(inputs[:, count:])
        return F.silu(F.conv1d(inputs.mT, weight[:, None], groups=CHANNELS)).mT.flatten(0, 1)

    moved = 4 * sequences * (count + TAPS - 1) * CHANNELS
    ours, peers = calling(torch_ferrum.causal_conv1d), {"torch": calling(plain)}
    return Case(f"causal-conv/{sequences}x{count}", make, ours, peers, close_to(plain), moved, target=1)


def gated_norm(device: torch.device, tokens: int) -> Case:
    def plain(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x.unflatten(1, (HEADS, SIZE)), (SIZE,), weight, 1e-6).flatten(1) * F.silu(gate)

    def make() -> Inputs:
        return *(random(device, DTYPE, tokens, HEADS * SIZE) for _ in "xz"), random(device, DTYPE, SIZE)

    ours, peers = calling(torch_ferrum.gated_rms_norm), {"torch": calling(plain)}
    return Case(f"gated-norm/{tokens}", make, ours, peers, close_to(plain), 6 * tokens * HEADS * SIZE, target=1)


def cases(device: torch.device) -> Iterator[Case]:
    shapes = ((1, 1), (64, 1), (1, 2048), (8, 250)) if device.type == "cuda" else ((1, 1), (16, 1), (1, 512))
    for build in (delta_rule, convolution):
        yield from (build(device, *shape) for shape in shapes)
    yield from (gated_norm(device, tokens) for tokens in (1, 2048))
