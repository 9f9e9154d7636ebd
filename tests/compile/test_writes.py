"""Programs of views, copies and writes give compiled what they give eagerly, or raise where the docs say so."""

import os
import random

import pytest
import random_programs
import torch
from torch._inductor import config
from torch._inductor.codecache import FxGraphHashDetails

import torch_ferrum as ferrum
from torch_ferrum.compile import backend
from torch_ferrum.ops import inductor

BACKENDS = {"inductor": "inductor", "ferrum": backend}
SEEDS = int(os.environ.get("FERRUM_TEST_PROGRAMS", 12))
REFUSAL = "Inductor would write to the wrong place"


@pytest.fixture(autouse=True)
def quick_compiler(fresh_compiler):
    with config.patch({"fx_graph_cache": False, "compile_threads": 1, "cpp.vec_isa_ok": False}):
        yield


def compare(text, layouts, device, name="inductor", dynamic=False):
    program = random_programs.function(text)
    compiled = torch.compile(program, backend=BACKENDS[name], fullgraph=True, dynamic=dynamic)
    actual, expected = (random_programs.observe(each, layouts, device) for each in (compiled, program))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=lambda found: f"{found}\n{layouts}\n{text}")


def compare_line(line, layout, device, name="inductor"):
    compare(f"def program(a, b, index): {line}", [layout, "whole"], device, name)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_program(seed, name, device):
    draw = random.Random(f"{seed} {name}")
    layouts = draw.choices(list(random_programs.LAYOUTS), k=2)
    try:
        compare(random_programs.source(f"{name} {seed}"), layouts, device, name, dynamic=draw.random() < 0.25)
    except RuntimeError as error:
        assert REFUSAL in str(error) and {"gaps", "offset"} & {*layouts}


PROGRAMS = {
    "both copies written": "u = a.clone(); ferrum.scale_inplace(a, 0.5); ferrum.scale_inplace(u, 3.0); return [u]",
    "copied after the write": "ferrum.scale_inplace(a, 0.5); return [a.clone()]",
    "copied by a sum": "u = a + torch.zeros_like(a); ferrum.scale_inplace(a, 0.5); return [u]",
    "swapped": "u = a.clone(); ferrum.add_inplace(a, b); b.copy_(u); return []",
    "read late": "u = a + 1; ferrum.add_inplace(a, u); return [u * 2]",
    "update of a part": "u = (a + 1)[2:].index_put((index,), b[0]); v = u.sum(); ferrum.scale_inplace(u, 2.0); "
    "return [u + v]",
    "read in another dtype": "u = a.clone(); ferrum.scale_inplace(a.view(torch.bfloat16), 2.0); return [u + 1]",
}


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_known_fault(program, name, device):
    compare_line(PROGRAMS[program], "whole", device, name)


@pytest.mark.parametrize(
    "line",
    [
        "u = a.clone(); a[index] = 1; u[index] = 2; return [u]",
        "u = a.index_put((index,), b[0]); a.copy_(b); return [u]",
        "u = a.clone(); a.copy_(b); b.copy_(u); return []",
    ],
)
def test_our_back_end_also_protects_torchs_writes(line, device):
    compare_line(line, "whole", device, "ferrum")


@pytest.mark.parametrize(
    "line",
    ["ferrum.scale_inplace(a[1:3], 3.0); return []", "a[index] = 2; ferrum.scale_inplace(a[:, 1], 3.0); return []"],
)
def test_an_input_that_starts_inside_its_storage(line, device):
    try:
        compare_line(line, "offset", device)
    except RuntimeError as error:
        assert REFUSAL in str(error) and torch.__version__ < "2.13"


@pytest.mark.parametrize(
    ("line", "layout"),
    [
        ("a.copy_(b); ferrum.scale_inplace(a[1], 3.0); return []", "gaps"),
        ("ferrum.scale_inplace(a.view(torch.bfloat16)[1], 2.0); return []", "offset"),
    ],
)
def test_a_write_that_inductor_cannot_place_is_refused(line, layout):
    with pytest.raises(RuntimeError, match=f"scale_inplace.*x must not be part of an input.*{REFUSAL}"):
        compare_line(line, layout, "cpu")


@pytest.mark.parametrize("layout", ["offset", "gaps"])
def test_a_view_from_before_its_base_was_replaced(layout, device):
    compare_line("view = a[1]; a.mul_(2); ferrum.scale_inplace(view, 3.0); return []", layout, device)


def test_a_view_that_only_looks_like_a_slice(device):
    compare_line("a.mul_(3); ferrum.scale_inplace(a[::2], 2.0); return []", "gaps", device)


@pytest.mark.parametrize(
    "line",
    [
        "a[::2][index] = 2; ferrum.scale_inplace(a[..., :2], 3.0); ferrum.scale_inplace(a[::2].detach(), 3.0)",
        "a.mul_(2); ferrum.add_inplace(a[:, 1].detach(), a[:, 1])",
    ],
)
def test_a_written_temporary_lies_as_it_was_traced(line, device):
    compare_line(f"{line}; return []", "transposed", device)


def test_a_view_of_an_update_without_its_gaps_is_read_before_the_write(device):
    line = "a[..., :2].mul_(2); t = torch.cat(a[::2].split(1)); ferrum.add_inplace(a, a); return [t]"
    compare_line(line, "gaps", device)


def test_fused_loops_stay_after_the_write_that_they_read(device):
    lines = [
        "t = b.clone(); ferrum.scale_inplace(a, -1.0); u = a.clone(); ferrum.scale_inplace(a, 2.0)",
        "u[..., :2].copy_(t[..., :2].clone()); ferrum.scale_inplace(u, 2.0); return [t, u]",
    ]
    compare_line("; ".join(lines), "whole", device, "ferrum")


def fork(keys, values, new, slots):
    forked = keys.clone(), values.clone()
    ferrum.kv_cache_append(new, new, keys, values, slots)
    ferrum.kv_cache_append(-new, -new, *forked, slots + 1)
    return forked


@pytest.mark.parametrize("name", BACKENDS)
def test_a_forked_cache_goes_its_own_way(name, device):
    def results(function):
        caches = [torch.zeros(2, 4, 1, 8, device=device) for _ in "kv"]
        return function(*caches, torch.ones(1, 1, 8, device=device), torch.tensor([2], device=device)), caches

    torch.testing.assert_close(results(torch.compile(fork, backend=BACKENDS[name], fullgraph=True)), results(fork))


def test_a_fork_copies_each_cache_once(device):
    caches = [torch.zeros(2, 4, 1, 8, device=device) for _ in "kv"]
    schedule = ferrum.explain(fork, *caches, torch.ones(1, 1, 8, device=device), torch.tensor([2], device=device))
    assert sum(buffer.shape == caches[0].shape and not buffer.is_input for buffer in schedule.buffers) == 2


def test_a_training_graph_that_writes(device):
    def step(x, weight, seen):
        before = seen.clone()
        ferrum.add_inplace(seen, x)
        ferrum.scale_inplace(before, 2.0)
        return (x * weight * before).sin().sum(), before, seen.clone()

    def results(function):
        x, weight, seen = (torch.arange(4.0, device=device) + at for at in range(3))
        loss, *copies = function(x, weight.requires_grad_(), seen)
        gradient = torch.autograd.grad(loss, weight)
        return gradient, copies, seen.add_(1)

    torch.testing.assert_close(results(torch.compile(step, fullgraph=True)), results(step))


def test_code_that_was_cached_without_the_repairs_is_not_reused():
    inductor.join_cache_key()
    assert inductor.__name__ in str(FxGraphHashDetails(None, [], {}, []).inductor_config)
