"""The modules against torch's own."""

import pytest
import torch
import torch.nn.functional as F

from torch_ferrum import nn


def randomized(module):
    torch.manual_seed(0)
    for weight in module.parameters():
        weight.data.normal_(std=0.2)
    return module


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("Linear", (24, 10)), ("RMSNorm", (24, 0.1)), ("LayerNorm", (24, 0.1)), ("Embedding", (9, 24))],
)
def test_a_module_takes_the_place_of_torchs(name, arguments, device):
    theirs = randomized(getattr(torch.nn, name)(*arguments, device=device))
    ours = getattr(nn, name)(*arguments, device=device)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randint(9, (2, 3), device=device) if name == "Embedding" else torch.randn(2, 3, 24, device=device)
    torch.testing.assert_close(ours(x), theirs(x))
    gradients = (torch.autograd.grad(module(x).square().sum(), list(module.parameters())) for module in (ours, theirs))
    torch.testing.assert_close(*gradients)


def test_weights_are_not_declared_constant():
    assert not nn.Linear(2, 2).constant_weight


def test_gated_mlp_with_a_norm_and_a_residual(device):
    mlp, norm = randomized(nn.GatedMLP(24, 40, bias=True)).to(device), randomized(nn.RMSNorm(24, 0.1)).to(device)
    x = torch.randn(5, 24, device=device)
    normed = F.rms_norm(x, (24,), norm.weight, 0.1)
    gate, up = F.linear(normed, mlp.gate_up_proj.weight, mlp.gate_up_proj.bias).chunk(2, dim=-1)
    expected = F.linear(F.silu(gate) * up, mlp.down_proj.weight, mlp.down_proj.bias) + x
    torch.testing.assert_close(mlp(x, norm, residual=x), expected)
    torch.testing.assert_close(torch.compile(mlp, fullgraph=True, backend="aot_eager")(x, norm, x), expected)


@torch.no_grad()
def test_paged_attention_prefills_and_decodes(device):
    layer = randomized(nn.PagedAttention(24, heads=4, kv_heads=2, head_size=16, device=device))
    x, cache = torch.randn(6, 24, device=device), layer.empty_cache(blocks=2, block_size=4)
    q, k, v = F.linear(x, layer.qkv_proj.weight).view(1, 6, 8, 16).transpose(1, 2).split([4, 2, 2], dim=1)
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    expected = F.linear(attended[0].transpose(0, 1).flatten(1), layer.o_proj.weight)

    with device:
        no_rotation, table = torch.tensor([1.0] * 8 + [0.0] * 8).repeat(6, 1), torch.tensor([[1, 0]])
        queries = nn.Queries(torch.tensor([0, 5]), torch.arange(5), torch.tensor([4, 5, 6, 7, 0]))
        prefill = nn.PagedBatch(no_rotation, table, torch.tensor([5]), queries)
        decode = nn.PagedBatch(no_rotation, table, torch.tensor([6]))
    torch.testing.assert_close(torch.cat([layer(x[:5], prefill, cache), layer(x[5:], decode, cache)]), expected)
