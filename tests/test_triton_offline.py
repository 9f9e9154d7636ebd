"""What can be known of the GPU kernels without a GPU."""

import pytest
from proving import run_python

ANY_CARD = {
    "gluon one_token",
    "gluon attention",
    "gluon gemm.narrow",
    "triton one_token",
    "triton gemm.tiled",
    "triton attention",
}
ANY_CARD |= {"gluon quantized.vector", "gluon quantized.narrow", "triton quantized.tiled", "triton quantized.lookup"}
ANY_CARD |= {"gluon experts.by_pair", "triton experts.grouped", "triton recurrent.chunks", "triton recurrent.delta"}
HOPPER = {"gluon gemm.hopper", "gluon quantized.hopper", "gluon attention_hopper"}


def offline(call, **environment):
    return run_python(f"import triton_offline; triton_offline.{call}", TRITON_INTERPRET="0", **environment)


def test_other_processes_fill_the_cache(tmp_path):
    assert offline("compile_in_workers()", TRITON_CACHE_DIR=str(tmp_path)).split() == ["{False}", "{True}"]


@pytest.mark.parametrize("capability", [80, 90])
def test_each_kernel_compiles(capability):
    compiled = set(offline(f"compile_each_kernel({capability})").splitlines())
    assert compiled >= ANY_CARD
    assert compiled & HOPPER == (HOPPER if capability == 90 else set())


@pytest.mark.parametrize("shape", ["qwen3-0.6b", "qwen2.5-0.5b", "qwen3.5-0.8b"])
def test_a_new_prompt_length_or_batch_size_compiles_nothing(shape):
    needed, unrehearsed = map(int, offline(f"count_unrehearsed({shape!r})").split())
    assert needed > 20
    assert unrehearsed == 0
