"""Nothing that was computed or captured with old weights outlives them."""

import copy

import pytest
import torch
from tiny_models import LIMITS, assert_greedy, assert_no_page_taken, count_calls, oracle, random_prompts, tokens

from torch_ferrum import LLM, ops
from torch_ferrum.runner.engine.weight_watch import WeightWatch

(PROMPT,) = random_prompts(70)
NAME = "layers.0.self_attn.o_proj"


def assign_state(model, module, new, **options):
    model.load_state_dict({f"{NAME}.weight": new}, strict=False, **options)


def replace_module(model, module, new):
    model.set_submodule(NAME, other := copy.deepcopy(module))
    other.weight.copy_(new)


def write_in_inference_mode(model, module, new):
    with torch.inference_mode():
        module.weight.copy_(new)


def assign_inference_tensor(model, module, new):
    with torch.inference_mode():
        if module.weight.is_inference():
            module.weight.copy_(new)
        else:
            module.weight = torch.nn.Parameter(new.clone(), False)


def step_to(model, module, new):
    module.weight.grad = module.weight - new
    torch.optim.SGD([module.weight], lr=1, fused=True).step()


IN_PLACE = {
    "copy_": lambda model, module, new: module.weight.copy_(new),
    "through a view": lambda model, module, new: module.weight.view(-1).copy_(new.view(-1)),
    "through .data": lambda model, module, new: module.weight.data.copy_(new),
    "in inference mode": write_in_inference_mode,
    "load_state_dict": assign_state,
    "state_dict's .data": lambda model, module, new: module.state_dict()["weight"].data.copy_(new),
    "fused optimizer": step_to,
}
REPLACING = {
    ".data": lambda model, module, new: setattr(module.weight, "data", new.clone()),
    "parameter": lambda model, module, new: setattr(module, "weight", torch.nn.Parameter(new.clone())),
    "assign": lambda *args: assign_state(*args, assign=True),
    "module": replace_module,
    "inference tensor": assign_inference_tensor,
}


@pytest.mark.parametrize("way", IN_PLACE | REPLACING)
def test_the_next_call_uses_the_new_weights(way, load, llama, monkeypatch):
    llm, model = load(llama), oracle(llama)
    results, weight = tokens(llm, [PROMPT], 9), model.model.get_submodule(NAME).weight
    captures = count_calls(monkeypatch, ops, "capture")
    for _ in range(2):
        weight.copy_(weight.roll(1, 0))
        (IN_PLACE | REPLACING)[way](llm.model, llm.model.get_submodule(NAME), weight.to(llm.device, copy=True))
        results += tokens(llm, [PROMPT], 9)
        assert_greedy(model, PROMPT, results[-1])
        assert results[-1] != results[-2]
    assert bool(captures) == (way in REPLACING)


def uncounted(weight):
    """Its memory under another version counter, as NumPy, a collective or a raw pointer writes it."""
    return torch.from_dlpack(weight.detach())


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_write_that_torch_does_not_count(is_busy, load, llama):
    """It spares the weight's start, and is done and undone in turn."""
    llm, model, (other,) = load(llama), oracle(llama), random_prompts(60)
    weights = [uncounted(each.get_submodule(NAME).weight)[8:] for each in (llm.model, model.model)]
    stream, results = llm.stream([1], 500), []
    for prompt in (PROMPT, other, other, PROMPT):
        if is_busy:
            next(stream)
        results += tokens(llm, [prompt], 9)
        assert_greedy(model, prompt, results[-1])
        for weight in weights:
            weight.neg_()
    assert results[0] != results[3]
    assert results[1] != results[2]


def test_a_write_in_a_pause_that_is_undone_after_the_stream(load, llama):
    llm = load(llama)
    weight, stream = uncounted(llm.model.get_submodule(NAME).weight), llm.stream(PROMPT, 60)
    next(stream)
    weight.neg_()
    list(stream)
    weight.neg_()
    assert_greedy(oracle(llama), longer := PROMPT + stream.token_ids, tokens(llm, [longer], 9)[0])


def test_other_strides_over_the_same_memory(load, llama):
    llm, model = load(llama), oracle(llama)
    tokens(llm, [PROMPT], 9)
    for head in (llm.model.lm_head, model.lm_head):
        head.weight.data = head.weight.data.view(64, -1).T
    assert_greedy(model, PROMPT, tokens(llm, [PROMPT], 9)[0])


def test_the_checksum_misses_no_bit_and_no_swap(llama):
    model = LLM(llama, "cpu", **LIMITS).model
    watch, words = WeightWatch(model), uncounted(model.lm_head.weight).view(-1).view(torch.int64)
    watch.read()
    before, sign = words.clone(), -(2**63)
    for places in ([0], [len(words) - 1], [5_000], [7, 8], [7, 7 + 4093], slice(None), slice(5, None, 32)):
        for changed in (before[places] ^ 1, before[places] ^ sign, before[places].roll(1)):
            words[places] = changed
            assert watch.reads_differently() == (not torch.equal(words, before))
            words.copy_(before)


def test_weights_are_read_only_once_the_model_is_handed_out_and_prefixes_stay(llama, monkeypatch):
    reads, llm = count_calls(monkeypatch, WeightWatch, "_current_checksum"), LLM(llama, "cpu", **LIMITS)
    llm.update_weights({"model.norm.weight": torch.ones(64)})
    expected = tokens(llm, [PROMPT], 9)
    assert not reads
    assert llm.model.shape.width == 64
    tokens(llm, [PROMPT], 9)
    reads.clear()
    steps = count_calls(monkeypatch, type(llm._engine.executor), "run")
    assert [llm.generate([PROMPT, PROMPT], 9)[0].token_ids] == expected
    assert (len(reads), steps[0][1].counts) == (1, [len(PROMPT) % 16] * 2)


def test_a_changed_setting_of_a_module(load, llama):
    llm, model = load(llama), oracle(llama)
    before = tokens(llm, [PROMPT], 9)
    llm.model.layers[1].self_attn.scale = model.model.layers[1].self_attn.scaling = 0.01
    (after,) = tokens(llm, [PROMPT], 9)
    assert_greedy(model, PROMPT, after)
    assert [after] != before


def test_overwriting_the_checkpoint_changes_nothing(folder):
    llm, file = LLM(folder, "cpu", **LIMITS), folder / "model.safetensors"
    logits = llm.logits(PROMPT)
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert torch.equal(llm.logits(PROMPT), logits)


def test_a_model_loaded_in_inference_mode(load, llama):
    with torch.inference_mode():
        llm, model = load(llama), oracle(llama)
        tokens(llm, [PROMPT], 9)
        for each in (llm.model, model.model):
            each.get_submodule(NAME).weight.neg_()
        assert_greedy(model, PROMPT, tokens(llm, [PROMPT], 9)[0])


@pytest.mark.parametrize("speculate", [False, True])
def test_a_paused_call_goes_on_with_the_new_weights(speculate, load, llama):
    llm, model = load(llama, speculate=speculate), oracle(llama)
    results = llm.completions([[1], PROMPT], [3, 60])
    next(results)
    with llm._engine.changing_weights():
        for each in (llm.model, model.model):
            each.get_submodule(NAME).weight.neg_()
    new_tokens = next(results).token_ids
    assert_greedy(model, PROMPT + new_tokens[:20], new_tokens[20:])
    results.close()
    assert_no_page_taken(llm)
