import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

from torch_ferrum.ops.registry import triton_on_cpu


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Each real device."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch.device(request.param)


@pytest.fixture(params=["cpp", "triton"])
def kernel_device(request):
    """A device for each back end. Without a GPU, Triton runs in its interpreter: keep shapes small and avoid bf16."""
    if request.param == "cpp":
        yield torch.device("cpu")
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
