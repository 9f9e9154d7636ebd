"""Random programs of views, copies and writes, as source text, for comparing eager with compiled."""

import random

import torch

import torch_ferrum as ferrum

SIDE = 4
VIEWS = [
    "{}[1]",
    "{}[:, 1]",
    "{}[2:]",
    "{}[..., :2]",
    "{}[::2]",
    "{}.transpose(0, 1)",
    "{}[:]",
    "{}.unbind()[1]",
    "{}.detach()",
]
COPIES = [
    *["{}.clone()"] * 4,
    "{}.clone(memory_format=torch.contiguous_format)",
    "{} * 1",
    "{} + 1",
    "{0} + torch.zeros_like({0})",
    "torch.cat([{}])",
    "torch.cat({}.split(1))",
    "{}.to(torch.float64).to(torch.float32)",
    "{0}.index_put((index,), {0}[0])",
]
OUR_WRITES = [
    *["ferrum.scale_inplace({0}, {factor}.0)"] * 3,
    *["ferrum.add_inplace({0}, {other})"] * 2,
    "ferrum.copy_slice({other}, 1, {0}, 0, 1)",
]
TORCH_WRITES = ["{0}.mul_({factor})", "{0}.copy_({other}.clone())", "{0}[index] = {factor}"]
LAYOUTS = {
    "whole": lambda x: x[0].clone(),
    "transposed": lambda x: x[0].clone().transpose(0, 2),
    "offset": lambda x: x[1],
    "gaps": lambda x: x.view(SIDE, 2, SIDE, SIDE)[:, 0],
}


def source(seed, steps=8):
    """A function of two inputs, which returns some of the tensors that it has named."""
    draw, lines = random.Random(seed), []
    named = {name: torch.empty(SIDE, SIDE, SIDE) for name in "ab"}
    ours_at = draw.randrange(steps)

    def value(text):
        return eval(text, {"torch": torch, "index": torch.tensor([1])}, named)

    def operand(name, view):
        fits = value(name).dim() > 1 and min(value(view.format(name)).shape) > 1
        return view.format(name) if fits else name

    for step in range(steps):
        name, view = draw.choice([*named, *list(named)[-2:]]), draw.choice([*VIEWS, *["{}"] * 6])
        target = operand(name, view)
        if step == ours_at or draw.random() < 0.55:
            other = draw.choice([each for each in named if named[each].shape == named[name].shape])
            form = draw.choice(OUR_WRITES if step == ours_at else OUR_WRITES + TORCH_WRITES * 2)
            lines.append(form.format(target, other=operand(other, view), factor=draw.choice([2, 3, -1])))
        else:
            made = draw.choice([*COPIES, *["{}"] * 8]).format(target)
            lines.append(f"t{step} = {made}")
            named[f"t{step}"] = value(made)
        if step == ours_at:
            kept = name  # or the write might be dead code, and the graph none of our business
    lines.append(f"return [{', '.join(name for name in named if name == kept or draw.random() < 0.5)}]")
    return "def program(a, b, index):\n    " + "\n    ".join(lines)


def function(text):
    exec(text, scope := {"torch": torch, "ferrum": ferrum})
    return scope["program"]


def observe(program, layouts, device):
    """The results and the inputs' memory, and the same after a write to each, which shows what shares memory."""
    memory = [torch.arange(2.0 * SIDE**3, device=device).view(2, SIDE, SIDE, SIDE) + 200 * at for at in range(2)]
    inputs = [LAYOUTS[layout](each) for layout, each in zip(layouts, memory, strict=True)]
    tensors = [*program(*inputs, torch.tensor([1], device=device)), *inputs, *memory]
    before = [each.clone() for each in tensors]
    for each in tensors:
        each.add_(1)
    return before, tensors
