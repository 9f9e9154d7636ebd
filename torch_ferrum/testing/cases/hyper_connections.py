from torch_ferrum.testing.case import Arguments, Draw, builtin


def injected(
    draw: Draw, tokens: int, count: int, width: int, adds: bool = True, std: float = 1, **options: float
) -> Arguments:
    added = {"update": draw.normal(tokens, width, std=std), "gates": draw.normal(tokens, count, mean=1, std=0.4)}
    weight = draw.uniform(count, width, low=0.5, high=1.5)
    return {
        "streams": draw.normal(tokens, count, width, std=std),
        "weight": weight,
        **(added if adds else {}),
        **options,
    }


def mixed(draw: Draw, tokens: int, count: int, width: int, gates: bool = True) -> Arguments:
    arguments = {"streams": draw.normal(tokens, count, width), "shares": draw.normal(tokens, count, width, mean=0.5)}
    return arguments | (
        {"gate_weight": draw.normal(count, count * width, std=(count * width) ** -0.5)} if gates else {}
    )


def _copies(draw: Draw) -> Arguments:
    return injected(draw, 3, 4, 64, adds=False) | {"streams": draw.normal(3, 1, 64).expand(-1, 4, -1)}


CASES = [
    builtin("inject_rms_norm", "odd sizes, eps matters", injected, 5, 3, 37, eps=3.0),
    builtin("inject_rms_norm", "4 streams of 2,560", injected, 9, 4, 2560),
    builtin("inject_rms_norm", "copies of one stream", _copies),
    builtin("inject_rms_norm", "squares beyond float16", injected, 2, 2, 64, std=5000),
    builtin("mix_streams", "odd sizes", mixed, 9, 3, 37),
    builtin("mix_streams", "4 streams of 2,560", mixed, 9, 4, 2560),
    builtin("mix_streams", "no gates", mixed, 3, 2, 64, gates=False),
]
