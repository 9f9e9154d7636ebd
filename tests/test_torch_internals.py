"""Torch's private names: only two modules use them, they exist, and each does what its fallback does."""

import ast
import importlib.util
import pkgutil
import weakref
from pathlib import Path

import pytest
import torch
from proving import needs_gpu, run_python
from torch.autograd import forward_ad

import torch_ferrum
from torch_ferrum import torch_internals

PACKAGE = Path(torch_ferrum.__file__).parent
HOMES = ("torch_internals.py", "inductor_internals.py")
TREES = {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
aten = torch.ops.aten


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(tree, members):
    """Private parts of torch's namespace, and the private `members` of its classes on any object."""
    modules = {"torch", "aten", "F"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                modules |= {alias.asname or alias.name} if path[0] == "torch" else set()
                if "mock" in path or (path[0] == "torch" and any(map(is_private, path))):
                    yield ".".join(path)
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            if node.attr in members or ast.unparse(node).partition(".")[0] in modules:
                yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and (node.value in members or str(node.value).startswith("torch._")):
            yield node.value


def test_no_other_file_names_one_or_mocks_anything():
    samples = torch.nn.Module(), torch.ones(1), aten.add.Tensor, torch.fx.Graph().placeholder("x")
    nodes = [node for path, tree in TREES.items() if path.name not in HOMES for node in ast.walk(tree)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}
    members = {name for sample in samples for name in dir(sample) if is_private(name)} - ours
    found = {str(path.relative_to(PACKAGE)): list(private_uses(tree, members)) for path, tree in TREES.items()}
    assert all(found.pop(home) for home in HOMES)
    assert {path: uses for path, uses in found.items() if uses} == {}


def test_this_torch_has_them_all():
    import torch_ferrum.inductor_internals  # noqa: F401

    needs_cuda = () if torch.cuda.is_available() else ("torch.cuda.memory:",)
    assert [name for name in torch_internals.missing if not name.startswith(needs_cuda)] == []


def without(is_gone):
    """The module as it would be under a torch that lacks some names."""

    def resolve(path):
        if is_gone(path):
            raise AttributeError(path)
        return resolve_name(path)

    resolve_name, module = pkgutil.resolve_name, importlib.util.module_from_spec(torch_internals.__spec__)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pkgutil, "resolve_name", resolve)
        module.__spec__.loader.exec_module(module)
    return module


@pytest.fixture(params=["private", "public"])
def internals(request):
    return torch_internals if request.param == "private" else without(lambda path: True)


def test_the_ops_run_without_any_of_them():
    code = """
import pkgutil, torch
pkgutil.resolve_name = lambda path: torch.gone
import torch_ferrum as ferrum
x, weight = torch.ones(2, 3), torch.ones(4, 3, requires_grad=True)
ferrum.scale_inplace(x, 2.0)
ferrum.gemm(x, weight).sum().backward()
print(weight.grad.unique().item(), x._version)
"""
    assert run_python(code).split() == ["4.0", "1"]


def test_a_feature_that_needs_a_missing_name_says_which():
    bare = without(lambda path: True)
    with pytest.raises(RuntimeError, match=r"needs torch\.utils\._python_dispatch\.TorchDispatchMode, which torch"):
        bare.EagerDispatchMode()
    with pytest.raises(RuntimeError, match=r"needs torch\.utils\._pytree\.tree_leaves"):
        bare.tree_leaves([])


@pytest.mark.parametrize("count", [1, 2])
def test_a_layout_guard_sees_every_change_but_the_address(count, internals):
    x = torch.ones(2, 2)
    is_alike, freed = internals.layout_guard([x] * count), weakref.ref(x)
    assert is_alike(*[x] * count) and is_alike(*(torch.zeros(2, 2) for _ in range(count)))
    others = [x.T, x[:1], x.half(), x.to("meta"), x.to_sparse(), torch._neg_view(x), torch.nn.Parameter(x, False), None]
    assert not any(is_alike(*[x] * (count - 1), other) for other in others)
    del x, others
    assert freed() is None


class Noting(torch_internals.EagerDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


def test_dispatch_modes():
    with Noting() as mode:
        with torch_internals.without_dispatch_modes():
            x = torch.ones(1)
        assert torch_internals.is_in_dispatch_mode()
        x.neg()
    assert mode.ops == [aten.neg.default] and not torch_internals.is_in_dispatch_mode()


def test_modes_that_were_left_in_force_are_ended():
    restorers = torch_internals.function_mode_restorer(), torch_internals.dispatch_mode_restorer()
    torch.device("meta").__enter__()
    mode = Noting().__enter__()
    for restore in restorers * 2:
        restore()
    assert torch.ones(1).is_cpu and not mode.ops and not torch_internals.is_in_dispatch_mode()


def test_the_stance_that_turns_compiled_functions_off(monkeypatch):
    compiled = torch.compile(lambda x: x + torch.compiler.is_dynamo_compiling(), backend="eager")
    assert compiled(torch.zeros(1)).item() == 1
    monkeypatch.setattr(*torch_internals.eager_stance())
    assert compiled(torch.zeros(1)).item() == 0


def test_trees():
    assert torch_internals.tree_leaves(torch_internals.tree_map_only(int, str, (1, {"a": [2.0]}))) == ["1", 2.0]


def test_a_negated_view():
    x = torch.ones(1)
    negated = torch_internals.negated_view(x)
    assert negated.item() == -1 and negated.data_ptr() == x.data_ptr()


def test_a_schema():
    assert [each.is_write for each in torch_internals.schema(aten.neg_.default).arguments] == [True]


def test_a_modules_tables_and_hooks():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
    tables = [vars(each)[name] for each in module.modules() for name in torch_internals.MODULE_TABLES]
    assert {"0", "weight", "running_mean"} <= {name for table in tables for name in table}
    everywhere = torch.nn.modules.module.register_module_forward_hook
    for register in (module.register_forward_hook, module.register_forward_pre_hook, everywhere):
        with register(print):
            assert torch_internals.is_intercepted(module)
        assert not torch_internals.is_intercepted(module)
    module.forward = print
    assert torch_internals.is_intercepted(module)


def test_versions(internals):
    x = torch.ones(1)
    internals.increment_version([x])
    assert internals.version_of(x) == 1


def test_autograd(internals):
    x = torch.ones(1, requires_grad=True)
    assert internals.any_requires_grad(None, 1, out=x) and not internals.any_requires_grad(x.detach(), None)
    with internals.below_autograd():
        assert not x.neg().requires_grad
    with internals.InferenceMode(True):
        assert torch.is_inference_mode_enabled()


def test_the_level_of_forward_mode():
    assert torch_internals.forward_ad_level() < 0
    with forward_ad.dual_level():
        assert torch_internals.forward_ad_level() == 0


def test_a_transform_is_noticed():
    assert not torch_internals.is_transformed()
    assert torch.vmap(lambda x: x * torch_internals.is_transformed())(torch.ones(1))


def test_decomposing(internals):
    assert internals.decompose(aten.flatten.using_ints, torch.ones(2, 3)).shape == (6,)
    assert internals.decompose(aten.neg.default, torch.ones(1)) is NotImplemented


def test_suspending_autocast(internals, device):
    x = torch.ones(1, 1, device=device)
    with torch.autocast(device.type):
        with internals.without_autocast():
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype != torch.float32


def test_convolution(internals, device):
    x = torch.ones(1, 1, 3, device=device)
    assert internals.convolution(x, x, None, [1], [0], [1], False, [0], 1, False, True, True, False).item() == 3


def test_allocating(internals, device):
    allocate = internals.allocator((2, 3), (1, 2), torch.float16, torch.empty(0, device=device).device)
    with Noting() as mode:
        watched = allocate()
    assert mode.ops == [aten.empty_strided.default]
    for x in (watched, allocate()):
        assert (x.shape, x.stride(), x.dtype, x.device.type) == ((2, 3), (1, 2), torch.float16, device.type)


def test_amx_is_only_enabled_where_it_is(internals):
    assert internals.has_amx() or not internals.enable_amx()


@needs_gpu
def test_holding_a_stream():
    torch_internals.hold_cuda_stream(200_000_000)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
