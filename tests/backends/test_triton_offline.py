"""What can be known of the GPU kernels without a GPU."""

import pytest
from proving import run_python

ANY_CARD = {
    "gluon attention.one_token",
    "gluon attention.dense",
    "gluon gemm.narrow",
    "triton attention.one_token",
    "triton gemm.tiled",
    "triton attention.dense",
    "triton attention.ragged",
    "triton attention.schedule",
}
ANY_CARD |= {"gluon quantized.vector", "gluon quantized.narrow", "triton quantized.tiled", "triton quantized.lookup"}
ANY_CARD |= {"gluon experts.by_pair", "triton experts.grouped", "triton recurrent.chunks", "triton recurrent.tokens"}
ANY_CARD |= {"gluon experts.narrow", "triton experts.tiled"}
HOPPER = {
    "gluon recurrent.scan_hopper",
    "gluon gemm.hopper",
    "gluon quantized.hopper",
    "gluon quantized.cooperative",
    "gluon quantized.eight_bit.product",
    "triton quantized.eight_bit.activations",
    "gluon experts.eight_bit",
    "gluon experts.hopper",
    "gluon experts.persistent",
    "triton experts.sorted_rows",
    "gluon attention.dense_hopper",
    "gluon attention.ragged_hopper",
    "gluon attention.one_token_hopper",
}


def offline(call, **environment):
    return run_python(f"import triton_offline; triton_offline.{call}", TRITON_INTERPRET="0", **environment)


def test_other_processes_fill_the_cache(tmp_path):
    assert offline("compile_in_workers()", TRITON_CACHE_DIR=str(tmp_path)).split() == ["{False}", "{True}"]


@pytest.mark.parametrize("capability", [80, 90])
def test_each_kernel_compiles(capability):
    compiled = set(offline(f"compile_each_kernel({capability})").splitlines())
    assert compiled >= ANY_CARD
    assert compiled & HOPPER == (HOPPER if capability == 90 else set())


@pytest.mark.parametrize(
    ("op", "case", "streams"),
    [
        ("gemm", "64 x 256 x 512", True),
        ("gemm", "512 x 256 x 512", False),
        ("quantized_gemm", "int8-g32-f16, 37 rows", False),  # see eviction.py
    ],
)
def test_a_weight_that_is_read_once_leaves_the_cache_first(op, case, streams):
    weight_copies, other_copies = map(int, offline(f"print_hinted_copies({op!r}, {case!r})").split())
    assert bool(weight_copies) == streams
    assert other_copies


@pytest.mark.parametrize(("op", "copies"), [("gemm", 1), ("quantized_gemm", 2)])
def test_a_cooperative_tile_computes_only_its_columns_and_shares_x(op, copies):
    assert offline(f"print_cooperative({op!r})").split() == ["m64n160k16", str(copies)]


def test_paged_prefill_loads_whole_vectors_ahead():
    copies, single_loads = map(int, offline("print_prefill_loads()").split())
    assert copies
    assert single_loads == 0


def test_a_cluster_sums_its_splits_itself():
    assert offline("print_clusters()").split() == ["_gemm", "4"]


@pytest.mark.parametrize("setting", ["TRITON_STORE_BINARY_ONLY", "TRITON_KERNEL_OVERRIDE"])
def test_no_cluster_is_planned_where_the_ptx_cannot_be_edited(setting, tmp_path):
    kernels = offline("print_clusters()", TRITON_HOME=str(tmp_path), **{setting: "1"})
    assert kernels.split() == ["_gemm", "_sum_splits"]


@pytest.mark.parametrize("shape", ["qwen3-0.6b", "qwen2.5-0.5b", "smollm2-135m", "qwen3.5-0.8b"])
def test_a_new_prompt_length_or_batch_size_compiles_nothing(shape):
    needed, unrehearsed = map(int, offline(f"count_unrehearsed({shape!r})").split())
    assert needed > 20
    assert unrehearsed == 0


def test_workers_do_each_job_once_and_none_waits_behind_a_slow_one(tmp_path):
    assert offline(f"share_jobs({str(tmp_path / 'done')!r})").split() == [*map(str, range(1, 9)), "0"]
