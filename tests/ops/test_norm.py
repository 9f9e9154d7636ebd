import math

import pytest
import torch
from proving import (
    MANY,
    SAMPLES,
    each_backend,
    each_case,
    inputs,
    prove,
)

import torch_ferrum as ferrum
from torch_ferrum.testing import builtin
from torch_ferrum.testing.cases.norm import gated_heads, rows

OPS = ("rms_norm", "fused_add_rms_norm", "rms_norm_add", "layer_norm", "softmax", "logsumexp")


@each_case(*OPS, "gated_rms_norm")
def test_case(case, backend, dtype):
    prove(case, backend, dtype)


@pytest.mark.parametrize("op", OPS)
def test_many_rows(op, device):
    prove(builtin(op, "many rows", rows, op, MANY, 5), device.type)


@pytest.mark.parametrize("shape", [(MANY, 3), (1, 3 * MANY)], ids=["rows", "heads"])
def test_many_gated_heads(shape, device):
    prove(builtin("gated_rms_norm", "many", gated_heads, *shape, size=3), device.type)


@each_backend
@pytest.mark.parametrize("op", [*OPS, "gated_rms_norm"])
def test_nan_stays_in_its_row(op, backend):
    def build(draw):
        arguments = SAMPLES[op].build(draw)
        arguments["x"][1, 2, 30] = math.nan
        return arguments

    prove(builtin(op, "one NaN", build), backend)


def test_the_fused_sum_is_rounded_once(kernel_device):
    arguments = inputs(SAMPLES["fused_add_rms_norm"], kernel_device)
    assert torch.equal(ferrum.fused_add_rms_norm(**arguments)[1], arguments["x"] + arguments["residual"])
