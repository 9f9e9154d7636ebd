import torch

from torch_ferrum.ops.activation import ACTIVATIONS
from torch_ferrum.testing.case import Arguments, Draw, builtin


def values(draw: Draw, *shape: int, **options: str | float) -> Arguments:
    return {"x": draw.normal(*shape, std=2), **options}


def _apart(draw: Draw, *shape: int, **options: str | float) -> Arguments:
    return {"x": draw.normal(*shape[:-1], shape[-1] + 8, std=2)[..., 8:], "up": draw.normal(*shape), **options}


def _tails(draw: Draw, **options: str | float) -> Arguments:
    """Gates far enough out to overflow a naive exp or tanh."""
    gate = torch.tensor([-6e4, -1e3, -100, -20, -10.5, -1e-4, 0, 1e-4, 10.5, 20, 100, 1e3, 6e4])
    return {"x": torch.cat([gate, 1 / gate.abs().clamp(min=1)]).to(draw.dtype), **options}


CASES = [
    builtin("gelu", "odd width", values, 3, 5, 37),
    builtin("gelu", "no dimensions", values),
    builtin("gelu", "large", values, 130, 3072),
    builtin("gelu", "padded rows", lambda draw: {"x": draw.normal(6, 100)[:, 3:70]}),
    builtin("gelu", "far tails", _tails),
    builtin("softcap", "odd width", values, 3, 5, 37, limit=3.0),
    builtin("softcap", "far below the limit", values, 3, 4096, limit=1000.0),
    builtin("softcap", "padded rows", lambda draw: {"x": draw.normal(6, 100)[:, 3:70], "limit": 0.5}),
    builtin("softcap", "far tails", _tails, limit=30.0),
    builtin("gated_activation", "gate and up apart", _apart, 3, 5, 37, activation="sigmoid"),
    builtin("gated_activation", "large and apart", _apart, 33, 4096),
    *(builtin("gated_activation", name, values, 3, 5, 2 * 37, activation=name) for name in ACTIVATIONS),
    builtin("gated_activation", "width 2 x 3420", values, 3, 2 * 3420),
    builtin("gated_activation", "large", values, 65, 2 * 4096),
    *(
        builtin("gated_activation", f"far tails of {name}", _tails, activation=name)
        for name in ("gelu_tanh", "silu", "sigmoid")
    ),
]
