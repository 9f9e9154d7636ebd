"""What the tests of quantized checkpoints share. The oracle is transformers on the exactly dequantized weights."""

import torch
from tiny_models import oracle, oracle_logits, random_prompts, tokens

from benchmarks.peers.transformers import as_modules_hold
from torch_ferrum.runner.loader import parameters


def oracle_with(folder, weights):
    model = oracle(folder)
    assert not model.load_state_dict(as_modules_hold({**weights}, model.config), strict=False).unexpected_keys
    return model


def held_weights(llm):
    """The packed matrices, dequantized, by their names in a checkpoint."""
    packed = {name for name, weight in parameters.stored_weights(llm.model) if weight.dtype == torch.uint8}
    return {name: weight.cpu() for name, weight in parameters.float_weights(llm.model) if name in packed}


def assert_runs_like(llm, model):
    expected = model.state_dict()
    held = held_weights(llm)
    assert held and all(torch.equal(weight, expected[name]) for name, weight in held.items())
    assert_close_to(llm, model)


def assert_close_to(llm, model):
    """Rounding the activations moves the logits a little; any mix-up would scramble them."""
    prompts = random_prompts(45, 3)
    exact = oracle_logits(model, prompts[0])
    assert (llm.logits(prompts[0]).float().cpu() - exact).norm() < 0.05 * exact.norm()
    for prompt, new_tokens in zip(prompts, tokens(llm, prompts, 6, ignore_eos=True), strict=True):
        logits = oracle_logits(model, prompt + new_tokens[:-1])[len(prompt) - 1 :]
        assert (logits.amax(-1) - logits[range(6), new_tokens]).max() < 0.2 * logits.std()
