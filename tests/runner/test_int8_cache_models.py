import pytest
import torch
from quantized_models import assert_close_to
from tiny_models import LIMITS, oracle

from torch_ferrum import LLM
from torch_ferrum.runner.engine.kv_cache import cache_bytes


def test_the_cache_is_small_and_the_model_nearly_the_same(llama, load):
    llm, plain = load(llama, kv_cache_dtype="int8"), load(llama)
    assert_close_to(llm, oracle(llama))
    assert not torch.equal(llm.logits([1, 2, 3]), plain.logits([1, 2, 3]))
    assert cache_bytes(llm.model, 1) / cache_bytes(plain.model, 1) == (32 + 8) / (32 * 4)
    llm.warm_up()


def test_another_dtype_is_refused(llama):
    with pytest.raises(ValueError, match="kv_cache_dtype must be None or int8, got 'fp8'"):
        LLM(llama, "cpu", kv_cache_dtype="fp8", **LIMITS)
