import torch

from torch_ferrum.testing.case import Arguments, Draw, builtin

TOKEN_MAJOR, HEAD_MAJOR, TOKENS_LAST = (0, 1, 2, 3), (0, 2, 1, 3), (0, 2, 3, 1)


def caches(
    draw: Draw, shape: tuple[int, int, int, int], order: tuple[int, ...] = TOKEN_MAJOR, value_size: int | None = None
) -> Arguments:
    """Caches `[blocks, block_size, kv_heads, D]` whose dimensions lie in memory in the given order."""
    return {
        name: torch.empty_permuted(own, order, dtype=draw.dtype).copy_(draw.normal(*own))
        for name, own in (("k_cache", shape), ("v_cache", (*shape[:3], value_size or shape[3])))
    }


def appended(
    draw: Draw,
    tokens: int,
    block_size: int,
    kv_heads: int,
    size: int,
    order: tuple[int, ...] = TOKEN_MAJOR,
    index: torch.dtype = torch.int64,
    value_size: int | None = None,
) -> Arguments:
    blocks = tokens // block_size + 2
    slots = draw.permutation(blocks * block_size)[:tokens].to(index)
    slots[2::5] = -1
    new = {"k": draw.normal(tokens, kv_heads, size), "v": draw.normal(tokens, kv_heads, value_size or size)}
    return new | caches(draw, (blocks, block_size, kv_heads, size), order, value_size) | {"slots": slots}


def _views_of_one(draw: Draw) -> Arguments:
    k, v = draw.normal(9, 4, 32).chunk(2, dim=1)
    k_cache, v_cache = draw.normal(4, 2, 4, 2, 32).unbind(1)
    return appended(draw, 9, 4, 2, 32) | {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache}


def _parts_of_a_latent(draw: Draw) -> Arguments:
    """MLA's cache takes the latent as k and the rotated elements as v."""
    k_cache, v_cache = draw.normal(4, 4, 1, 576).split([512, 64], -1)
    return appended(draw, 9, 4, 1, 512, value_size=64) | {"k_cache": k_cache, "v_cache": v_cache}


CASES = [
    builtin("kv_cache_append", "with padding", appended, 9, 4, 2, 32, exact=True),
    builtin("kv_cache_append", "one token", appended, 1, 16, 3, 64, index=torch.int32, exact=True),
    builtin("kv_cache_append", "many tokens, head-major", appended, 300, 16, 8, 128, HEAD_MAJOR, exact=True),
    builtin("kv_cache_append", "block size 5, head size 46", appended, 13, 5, 3, 46, exact=True),
    builtin("kv_cache_append", "tokens last", appended, 13, 8, 2, 24, TOKENS_LAST, exact=True),
    builtin("kv_cache_append", "K and V in one allocation", _views_of_one, exact=True),
    builtin("kv_cache_append", "keys of 48, values of 20", appended, 9, 4, 2, 48, value_size=20, exact=True),
    builtin("kv_cache_append", "keys of 576, values of 512", appended, 5, 4, 1, 576, value_size=512, exact=True),
    builtin("kv_cache_append", "two parts of MLA's cache", _parts_of_a_latent, exact=True),
]
