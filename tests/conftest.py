import os
import re

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

import metal_emulator

from torch_ferrum.ops.registry import triton_on_cpu

# These are about torch's compiler, autograd, file formats, the test tools or CUDA's streams. On the Metal emulator
# they would cost minutes and show nothing new.
_UNEMULATED = re.compile(
    r"test_(accelerate\w*|adapters|autograd|benchmarks|compile|families|gguf|kit|nn|quantized_checkpoints|real_models"
    r"|rewrites|schedules|streams|torch_internals|writes)\.py"
    r"|::test_(arguments_from_the_kernel_just_before|the_very_first_call|the_module_moves)"
)
_TOO_SLOW_FOR_CI = re.compile(
    r"::test_(many_heads|many_sequences|the_command_tunes|rounding_x)"
    r"|mixture_of_experts-(8 of 32, 70 tokens|300 experts|many rows)|gated_delta_rule-mixed and padded"
)


def pytest_collection_modifyitems(items):
    patterns = [_UNEMULATED, _TOO_SLOW_FOR_CI] if os.environ.get("CI") else [_UNEMULATED]
    emulated = (item for item in items if "metal_emulator" in item.name)
    left_out = {item for item in emulated if any(pattern.search(item.nodeid) for pattern in patterns)}
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(params=["cpu", "cuda", "metal_emulator"])
def device(request):
    """Each real device, and the CPU as an emulated Apple GPU."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if request.param == "metal_emulator":
        return request.getfixturevalue("emulated_metal")
    return torch.device(request.param)


@pytest.fixture
def emulated_metal():
    with metal_emulator.emulating():
        yield torch.device("cpu")


@pytest.fixture(params=["cpp", "triton", "metal_emulator"])
def kernel_device(request):
    """A device for each back end. Without a GPU, Triton runs in its interpreter: keep shapes small and avoid bf16."""
    if request.param == "cpp":
        yield torch.device("cpu")
    elif request.param == "metal_emulator":
        yield request.getfixturevalue("emulated_metal")
    elif torch.cuda.is_available():
        yield torch.device("cuda")
    else:
        with triton_on_cpu():
            yield torch.device("cpu")


@pytest.fixture(autouse=True, scope="session")
def _no_saved_tuning(tmp_path_factory):
    os.environ["FERRUM_CACHE_DIR"] = str(tmp_path_factory.mktemp("tuning"))


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def without_derivatives():
    with torch.no_grad():
        yield
