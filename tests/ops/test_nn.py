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


class OnePlusNorm(nn.RMSNorm):
    def forward(self, x):
        return F.rms_norm(x, (32,), 1 + self.weight, self.eps)


def hooked(norm):
    norm.register_forward_hook(lambda module, inputs, output: output * 2)
    return norm


def patched(norm):
    norm.forward = torch.tanh
    return norm


NORMS = {
    "layer": lambda: nn.LayerNorm(32),
    "torchs_layer": lambda: torch.nn.LayerNorm(32),
    "torchs_rms": lambda: torch.nn.RMSNorm(32, 0.1),
    "default_eps": lambda: torch.nn.RMSNorm(32),
    "no_weight": lambda: torch.nn.RMSNorm(32, 0.1, elementwise_affine=False),
    "two_dimensions": lambda: torch.nn.RMSNorm((3, 32), 0.1),
    "subclass": lambda: OnePlusNorm(32),
    "hooked": lambda: hooked(nn.RMSNorm(32)),
    "patched": lambda: patched(nn.RMSNorm(32)),
    "identity": torch.nn.Identity,
}


def takers_of_a_norm():
    """Each module, with a function that makes its arguments between x and the norm."""
    cos_sin, slots = torch.tensor([[1.0] * 8 + [0.0] * 8]), torch.arange(3)
    batch = nn.PagedBatch(cos_sin, slots[:, None], torch.ones_like(slots), state_slots=slots)
    packed, reordered = (nn.QuantizedLinear.from_float(torch.randn(8, 32), "int8") for _ in range(2))
    reordered.order = torch.randperm(32).int()
    attention, recurrent = nn.PagedAttention(32, 2, 1, 16), nn.GatedDeltaNet(32, 1, 1, 16, 16)
    plain = (nn.Linear(32, 8), nn.GatedMLP(32, 8), nn.MixtureOfExperts(32, 8, 4, 2, shared_width=8), packed, reordered)
    return dict.fromkeys((*plain, nn.StackedLinear([packed, nn.Linear(32, 8)])), tuple) | {
        nn.Experts(3, 32, 8): lambda: (slots[:, None], torch.ones(3, 1)),
        attention: lambda: (batch, attention.empty_cache(3)),
        recurrent: lambda: (batch, recurrent.empty_state(3)),
    }


@pytest.mark.parametrize("kind", NORMS)
@torch.no_grad()
def test_any_norm_gives_what_calling_it_gives(kind):
    norm, x = randomized(NORMS[kind]()), torch.randn(3, 32) + 1
    for module, arguments in takers_of_a_norm().items():
        torch.testing.assert_close(module(x, *arguments(), norm=norm), module(norm(x), *arguments()))


@pytest.mark.parametrize("other", [nn.LayerNorm(16, 1e-6), OnePlusNorm(16), nn.RMSNorm(16, 0.1), None], ids=str)
@torch.no_grad()
def test_a_norm_that_a_kernel_applies_cannot_be_swapped_for_another_kind(other):
    *_, (attention, paged), (recurrent, stateful) = takers_of_a_norm().items()
    attention.q_norm, attention.k_norm, recurrent.norm = nn.RMSNorm(16), other, nn.LayerNorm(16)
    for module, arguments in ((attention, paged), (recurrent, stateful)):
        with pytest.raises(ValueError, match="norm must be of the class RMSNorm"):
            module(torch.randn(3, 32), *arguments())


@pytest.mark.parametrize("kind", [nn.RMSNorm, torch.nn.RMSNorm])
def test_a_plain_rms_norm_is_fused(kind):
    with torch.profiler.profile() as profile:
        nn.Linear(8, 8)(torch.ones(8), norm=kind(8, 1e-6))
    assert not [each.name for each in profile.events() if "rms_norm" in each.name]
