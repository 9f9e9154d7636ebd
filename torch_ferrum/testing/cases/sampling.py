import math

import torch
from torch import Tensor

from torch_ferrum.testing.case import Arguments, Draw, builtin

SETTINGS = {
    "temperature": [0.7, 0.0, 1.0, 1.9, 0.05],
    "top_k": [40, 1, 0, 3, 2**31 - 1, 700, 2],
    "top_p": [0.9, 0.31, 1.0, 0.0, 0.97, 0.62],
    "min_p": [0.05, 0.0, 0.4, 1.0],
    "repetition_penalty": [1.3, 1.0, 0.6],
}
"""Rows cycle through these values."""


def logits(draw: Draw, *shape: int, std: float = 3, levels: int | None = None) -> Arguments:
    """With `levels`, the logits take only that many values, so most are tied."""
    values = draw.normal(*shape, std=std) if levels is None else -draw.integers(*shape, high=levels).to(draw.dtype)
    return {"logits": values}


def sampled(
    draw: Draw, rows: int, vocabulary: int, *names: str, std: float = 3, levels: int | None = None
) -> Arguments:
    """`names` are the optional arguments to pass."""
    optional = {name: torch.tensor(values).repeat(rows)[:rows] for name, values in SETTINGS.items()}
    optional |= {"seen": draw.uniform(rows, vocabulary) < 0.3, "mask": draw.uniform(rows, vocabulary) < 0.7}
    arguments = logits(draw, rows, vocabulary, std=std, levels=levels)
    arguments["seeds"] = draw.integers(rows, low=-(2**63), high=2**63 - 1)
    return arguments | {name: optional[name] for name in names}


def _special_rows(draw: Draw, vocabulary: int) -> Tensor:
    rows = draw.normal(8, vocabulary)
    rows[0], rows[1], rows[2, :-1] = -math.inf, math.nan, -math.inf
    rows[3, [vocabulary // 2, -1]] = math.nan
    rows[4, [vocabulary // 3, -2]] = math.inf
    rows[5, 1], rows[5, -3] = math.inf, -math.nan
    rows[6], rows[6, 5], rows[6, -1] = -1, -0.0, 0.0
    rows[7, -1] = torch.finfo(draw.dtype).max
    return rows


def _special_logits(draw: Draw, vocabulary: int, *names: str) -> Arguments:
    return sampled(draw, 8, vocabulary, *names) | {"logits": _special_rows(draw, vocabulary)}


def _rejecting_nan(draw: Draw, vocabulary: int, *names: str) -> Arguments:
    """With `names`, for `sample`."""
    settings = sampled(draw, 8, vocabulary, *names) if names else {}
    return settings | {"logits": _special_rows(draw, vocabulary), "reject_nan": True}


def _few_allowed(draw: Draw, vocabulary: int) -> Arguments:
    """Row i allows its last i tokens."""
    mask = torch.arange(vocabulary).flip(0) < torch.arange(6)[:, None]
    return sampled(draw, 6, vocabulary, *SETTINGS, "seen") | {"mask": mask}


def _batch_of_views(draw: Draw) -> Arguments:
    top_k = draw.integers(2, 3, high=9, dtype=torch.int32)
    return {"logits": draw.normal(2, 3, 120)[..., 1:100], "seeds": draw.integers(3, 2, high=99).T, "top_k": top_k}


_FILTERS = ("temperature", "top_k", "top_p", "min_p")
ALL = (*SETTINGS, "seen", "mask")

CASES = [
    builtin("argmax", "odd width", logits, 3, 5, 37),
    builtin("argmax", "one token", logits, 4, 1),
    builtin("argmax", "one row of 128,256", logits, 128_256),
    builtin("argmax", "rows of 50,257", logits, 9, 50_257),
    builtin("argmax", "many rows", logits, 300, 1_000),
    *(builtin("argmax", f"ties among {size}", logits, 3, size, levels=size // 8) for size in (300, 50_257)),
    *(
        builtin(
            "argmax", f"special values among {size}", lambda draw, size: {"logits": _special_rows(draw, size)}, size
        )
        for size in (300, 50_257)
    ),
    *(builtin("argmax", f"NaN rejected among {size}", _rejecting_nan, size) for size in (300, 50_257)),
    builtin("sample", "every setting", sampled, 12, 301, *ALL),
    builtin("sample", "no setting", sampled, 12, 301),
    *(builtin("sample", name, sampled, 21, 301, name, std=1) for name in (*_FILTERS, "mask", "seen")),
    builtin("sample", "repetition_penalty", sampled, 21, 301, "repetition_penalty", "seen"),
    builtin("sample", "one token", sampled, 7, 1, *ALL),
    builtin("sample", "ties", sampled, 30, 301, *_FILTERS, levels=5),
    builtin("sample", "flat", sampled, 30, 301, *_FILTERS, levels=1),
    builtin("sample", "batch of views", _batch_of_views),
    builtin("sample", "many rows", sampled, 420, 301, *ALL),
    builtin("sample", "one row of 128,256", sampled, 1, 128_256, "temperature", "top_k", "top_p"),
    builtin("sample", "no filter among 151,936", sampled, 2, 151_936, "temperature"),
    builtin("sample", "every setting among 50,257", sampled, 8, 50_257, *ALL),
    builtin("sample", "peaked among 50,257", sampled, 7, 50_257, *_FILTERS, std=12),
    builtin("sample", "nearly flat among 50,257", sampled, 6, 50_257, "top_p", std=0.1),
    builtin("sample", "ties among 50,257", sampled, 7, 50_257, *_FILTERS, levels=3),
    *(builtin("sample", f"few allowed among {size}", _few_allowed, size) for size in (301, 50_257)),
    *(builtin("sample", f"NaN rejected among {size}", _rejecting_nan, size, *ALL) for size in (301, 50_257)),
    builtin("sample", "special values", _special_logits, 301),
    *(
        builtin("sample", f"special values filtered among {size}", _special_logits, size, *_FILTERS)
        for size in (301, 50_257)
    ),
]
