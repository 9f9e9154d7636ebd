"""The steps around attention in MLA."""

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.mps.rope import rope_settings
from torch_ferrum.mps.runtime.launcher import Grid, Shader, divide_up, in_quads, is_wide

_TOKENS_PER_THREAD = 4
"""As in latent.metal."""


def head_gemm(out: Spec, x: Spec, weight: Spec, constant_weight: bool) -> Launch:
    tokens, heads, columns = out.shape
    return Shader(
        "latent.multiply_heads",
        (out.dtype,),
        Grid.of_threads(heads * columns, divide_up(tokens, _TOKENS_PER_THREAD)),
        x_strides=x.strides[:2],
        weight_strides=weight.strides,
        tokens=tokens,
        heads=heads,
        columns=columns,
        K=x.shape[2],
        x_aligned=in_quads(x),
        weight_aligned=in_quads(weight),
    )


def latent_append(
    out: Spec,
    q: Spec,
    q_rope: Spec,
    latents: Spec,
    positions: Spec,
    cos_sin: Spec,
    norm_weight: Spec,
    cache: Spec,
    slots: Spec,
    eps: float,
    interleaved: bool,
) -> Launch:
    tokens, heads, _ = q.shape
    return Shader(
        "latent.append_latents",
        (q.dtype,),
        Grid.of_simdgroups(heads + 1, tokens),
        norm=rope_settings(q, cos_sin, None, norm_weight, eps, interleaved),
        rope=rope_settings(q_rope, cos_sin, None, None, eps, interleaved),
        rope_strides=q_rope.strides[:2],
        latent_stride=latents.strides[0],
        cache_strides=cache.strides[:2],
        blocks=cache.shape[0],
        heads=heads,
        block_size=cache.shape[1],
        wide_positions=is_wide(positions),
        wide_slots=is_wide(slots),
    )
