import torch

from torch_ferrum.testing.case import Arguments, Draw, builtin

TOKEN_MAJOR, HEAD_MAJOR, TOKENS_LAST = (0, 1, 2, 3), (0, 2, 1, 3), (0, 2, 3, 1)


def caches(draw: Draw, shape: tuple[int, int, int, int], order: tuple[int, ...] = TOKEN_MAJOR) -> Arguments:
    """Caches `[blocks, block_size, kv_heads, D]` whose dimensions lie in memory in the given order."""
    return {
        name: torch.empty_permuted(shape, order, dtype=draw.dtype).copy_(draw.normal(*shape))
        for name in ("k_cache", "v_cache")
    }


def appended(
    draw: Draw,
    tokens: int,
    block_size: int,
    kv_heads: int,
    size: int,
    order: tuple[int, ...] = TOKEN_MAJOR,
    index: torch.dtype = torch.int64,
) -> Arguments:
    blocks = tokens // block_size + 2
    slots = draw.permutation(blocks * block_size)[:tokens].to(index)
    slots[2::5] = -1
    new = {name: draw.normal(tokens, kv_heads, size) for name in "kv"}
    return new | caches(draw, (blocks, block_size, kv_heads, size), order) | {"slots": slots}


def _views_of_one(draw: Draw) -> Arguments:
    k, v = draw.normal(9, 4, 32).chunk(2, dim=1)
    k_cache, v_cache = draw.normal(4, 2, 4, 2, 32).unbind(1)
    return appended(draw, 9, 4, 2, 32) | {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache}


CASES = [
    builtin("kv_cache_append", "with padding", appended, 9, 4, 2, 32, exact=True),
    builtin("kv_cache_append", "one token", appended, 1, 16, 3, 64, index=torch.int32, exact=True),
    builtin("kv_cache_append", "many tokens, head-major", appended, 300, 16, 8, 128, HEAD_MAJOR, exact=True),
    builtin("kv_cache_append", "block size 5, head size 46", appended, 13, 5, 3, 46, exact=True),
    builtin("kv_cache_append", "tokens last", appended, 13, 8, 2, 24, TOKENS_LAST, exact=True),
    builtin("kv_cache_append", "K and V in one allocation", _views_of_one, exact=True),
]
