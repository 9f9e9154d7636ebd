from torch_ferrum.testing.case import Arguments, Draw, builtin


def scaled(draw: Draw, *shape: int, scale: float = 0.3) -> Arguments:
    return {"x": draw.normal(*shape), "scale": scale}


def added(draw: Draw, shape: tuple[int, ...], y_shape: tuple[int, ...], alpha: float = 1.0) -> Arguments:
    return {"x": draw.normal(*shape), "y": draw.normal(*y_shape), "alpha": alpha}


def _aliased(draw: Draw, x: slice, y: slice) -> Arguments:
    both = draw.normal(5000)
    return {"x": both[x], "y": both[y]}


def _window(draw: Draw) -> Arguments:
    return {"x": draw.normal(5, 6, 7, 20)[1:, ::2, 2:5, 1::3].transpose(0, 2)}


CASES = [
    builtin("scale_inplace", "odd size", scaled, 7, 37),
    builtin("scale_inplace", "no dimensions", scaled),
    builtin("scale_inplace", "large", scaled, 129, 2048, scale=-2.0, exact=True),
    builtin("scale_inplace", "factor beyond float16", lambda draw: {"x": draw.normal(99, std=1e-3), "scale": 1e6}),
    builtin("scale_inplace", "window of a tensor", lambda draw: _window(draw) | {"scale": 0.5}),
    builtin("add_inplace", "odd size", added, (7, 37), (7, 37), alpha=-0.7),
    builtin("add_inplace", "large", added, (129, 2048), (129, 2048)),
    builtin("add_inplace", "broadcast row", added, (3, 5, 64), (64,)),
    builtin("add_inplace", "broadcast middle", added, (3, 5, 33), (3, 1, 33), alpha=2.0),
    builtin("add_inplace", "broadcast column", added, (9, 33), (9, 1)),
    builtin("add_inplace", "broadcast scalar", added, (9, 33), ()),
    builtin("add_inplace", "window of a tensor", lambda draw: _window(draw) | {"y": draw.normal(3, 1, 4, 7)}),
    builtin("add_inplace", "y is x", _aliased, slice(None), slice(None)),
    builtin("add_inplace", "y just behind x", _aliased, slice(1, None), slice(None, -1)),
    builtin("add_inplace", "y is an element of x", _aliased, slice(None), slice(0, 1)),
]
