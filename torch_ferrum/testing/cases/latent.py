from typing import Any

import torch
from torch import Tensor

from torch_ferrum.testing.case import Arguments, Draw, builtin
from torch_ferrum.testing.cases.norm import float32_norms
from torch_ferrum.testing.cases.rope import cos_sin


def by_head(draw: Draw, tokens: int, heads: int, n: int, k: int, transposed: bool = False, **options: Any) -> Arguments:
    """As in MLA, each head of x and each matrix is a part of a larger one."""
    weight = draw.normal(heads, k + 8, n)[:, 8:].mT if transposed else draw.normal(heads, n + 8, k)[:, 8:]
    return {"x": draw.normal(tokens, heads, k + 8, std=max(k, 1) ** -0.5)[..., :k], "weight": weight, **options}


def appended(
    draw: Draw, tokens: int, heads: int, rank: int, turned: int, index: torch.dtype = torch.int32, **options: Any
) -> Arguments:
    blocks = tokens // 4 + 2
    slots: Tensor = draw.permutation(4 * blocks)[:tokens].to(index)
    slots[1::4] = -1
    return {
        "q": draw.normal(tokens, heads, rank),
        "q_rope": draw.normal(tokens, heads, 8 + turned)[..., 8:],
        "latents": draw.normal(tokens, 8 + rank + turned, std=2)[:, 8:],
        "positions": draw.integers(tokens, high=100, dtype=index),
        "cos_sin": cos_sin(100, turned),
        "norm_weight": draw.normal(rank, mean=1, std=0.3),
        "cache": draw.normal(blocks, 4, rank + turned),
        "slots": slots,
        **options,
    }


CASES = [
    builtin("head_gemm", "odd sizes", by_head, 5, 3, 37, 19),
    builtin("head_gemm", "odd sizes, transposed", by_head, 70, 2, 37, 19, transposed=True),
    builtin("head_gemm", "into the latent", by_head, 1, 5, 512, 192, transposed=True),
    builtin("head_gemm", "out of the latent", by_head, 3, 5, 256, 512),
    builtin("head_gemm", "constant weight", by_head, 2, 5, 70, 192, transposed=True, constant_weight=True),
    builtin("head_gemm", "many tokens", by_head, 130, 2, 128, 136),
    builtin("head_gemm", "K is 0", by_head, 3, 2, 8, 0),
    builtin("latent_append", "odd sizes, eps matters", appended, 6, 5, 37, 6, eps=3.0),
    builtin("latent_append", "20 heads of 512 and 64", appended, 9, 20, 512, 64, interleaved=True),
    builtin("latent_append", "float32 norm", float32_norms, appended, 3, 2, 32, 16, torch.int64, interleaved=True),
]
