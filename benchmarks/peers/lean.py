"""A minimal decoder for one sequence, under Inductor with coordinate-descent tuning, replayed as a CUDA graph."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ferrum
from torch_ferrum.runner import LLM


class _Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    q_norm: Tensor | None
    k_norm: Tensor | None
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor
    keys: Tensor
    values: Tensor


def _norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return x if weight is None else F.rms_norm(x, weight.shape, weight, eps)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _embed(tokens: Tensor, position: Tensor, table: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    mask = torch.where(torch.arange(len(cos), device=cos.device) <= position, 0.0, -torch.inf)
    return F.embedding(tokens[position], table), cos[position], sin[position], mask


def _layer(x: Tensor, layer: _Layer, position: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, eps: float) -> Tensor:
    kv_heads, _, size = layer.keys.shape
    qkv = F.linear(_norm(x, layer.attention_norm, eps), layer.qkv, layer.qkv_bias).view(-1, 1, size)
    q, k, v = qkv.split([len(qkv) - 2 * kv_heads, kv_heads, kv_heads])
    q = _rotate(_norm(q, layer.q_norm, eps), cos, sin).view(kv_heads, -1, 1, size)
    layer.keys[:, position] = _rotate(_norm(k, layer.k_norm, eps), cos, sin)
    layer.values[:, position] = v
    # Spelled as sums, which Inductor fuses and tunes.
    scores = (q.float() * layer.keys[:, None].float()).sum(-1) * size**-0.5 + mask
    attended = (scores.softmax(-1)[..., None] * layer.values[:, None].float()).sum(-2).to(x.dtype)
    x = x + F.linear(attended.view(1, -1), layer.output)
    gate, up = F.linear(_norm(x, layer.mlp_norm, eps), layer.gate_up).chunk(2, -1)
    return x + F.linear(F.silu(gate) * up, layer.down)


def _head(x: Tensor, norm: Tensor, weight: Tensor, tokens: Tensor, position: Tensor, eps: float) -> Tensor:
    """The next token: the prompt's while it lasts."""
    given = tokens[position + 1]
    return torch.where(given < 0, F.linear(_norm(x, norm, eps), weight).argmax(-1), given)


def _compiled(function: Any) -> Any:
    return torch.compile(function, fullgraph=True, dynamic=False, options={"coordinate_descent_tuning": True})


class Lean:
    """Shares the weights of `llm`. It has no prefill: the prompt goes through the decode step."""

    def __init__(self, llm: LLM, rotary: Any, length: int) -> None:
        model, device, eps = llm._model, llm.device, llm._model.shape.eps
        table, norm, head = (module.weight.data for module in (model.embed_tokens, model.norm, model.lm_head))
        cos, sin = (angles[0] for angles in rotary(table, torch.arange(length, device=device)[None]))
        layers = [_gather(layer, length) for layer in model.layers]
        self._tokens = tokens = torch.zeros(length, dtype=torch.int64, device=device)
        self._position = position = torch.zeros(1, dtype=torch.int64, device=device)
        embed, run_layer, pick = map(_compiled, (_embed, _layer, _head))

        def step() -> None:
            x, *context = embed(tokens, position, table, cos, sin)
            for layer in layers:
                x = run_layer(x, layer, position, *context, eps)
            token = pick(x, norm, head, tokens, position, eps)
            tokens.index_copy_(0, position.add_(1), token)

        step()
        self._step = step  # also keeps alive what the graph reads
        self._graph = torch_ferrum.capture(step, device=device) if device.type == "cuda" else None

    def generate(self, prompts: list[list[int]], count: int) -> list[list[int]]:
        (prompt,) = prompts
        self._tokens.fill_(-1)[: len(prompt)] = torch.tensor(prompt)
        self._position.zero_()
        for _ in range(len(prompt) + count - 1):
            self._graph.replay() if self._graph else self._step()
        return [self._tokens[len(prompt) :][:count].tolist()]


def _gather(layer: Any, length: int) -> _Layer:
    attention, mlp = layer.self_attn, layer.mlp
    weights = [
        layer.input_layernorm.weight,
        attention.qkv_proj.weight,
        attention.qkv_proj.bias,
        attention.q_norm and attention.q_norm.weight,
        attention.k_norm and attention.k_norm.weight,
        attention.o_proj.weight,
        layer.post_attention_layernorm.weight,
        mlp.gate_up_proj.weight,
        mlp.down_proj.weight,
        *(mlp.down_proj.weight.new_zeros(attention.kv_heads, length, attention.head_size) for _ in "kv"),
    ]
    return _Layer._make(None if weight is None else weight.data for weight in weights)
