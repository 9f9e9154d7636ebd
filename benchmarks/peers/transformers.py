"""transformers' own model, as a peer and as the judge of generated tokens."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.cases.case import WrongOutput
from torch_ferrum.runner import LLM

SLACK = 0.5
"""How far a greedy token's logit may lie below the judge's best, in standard deviations. A wrong one is about 4."""


def twin(llm: LLM, dtype: torch.dtype | None = None) -> Any:
    """The same model. Float weights that have the dtype already are the very same memory."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(llm.config, dtype=(dtype := dtype or llm.dtype))
    weights = {name: weight.to(dtype) for name, weight in llm.model.float_weights()}
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
    model.requires_grad_(False).load_state_dict(weights, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(llm.config).to(llm.device)
    model.generation_config.eos_token_id = None
    return model.eval()


def generate(
    model: Any, prompts: list[list[int]], count: int, compiled: bool = False, **sampling: Any
) -> list[list[int]]:
    """On a GPU, a static cache makes transformers compile the decode step and replay it as a graph."""
    ids = torch.tensor(prompts, device=model.device)
    cache = {"cache_implementation": "static"} if compiled and count > 1 else {}
    settings = {"max_new_tokens": count, "do_sample": bool(sampling), **sampling, **cache}
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    return tokens[:, ids.shape[1] :].tolist()


def check_greedy(model: Any, prompts: list[list[int]], continuations: list[list[int]], count: int) -> None:
    """Near-ties may round either way, so each token of the first and last rows is judged given those before it."""
    if [len(tokens) for tokens in continuations] != [count] * len(prompts):
        raise WrongOutput(f"not {count} tokens for each of {len(prompts)} prompts")
    for row in {0, len(prompts) - 1}:
        ids = torch.tensor([prompts[row] + continuations[row]], device=model.device)
        logits: Tensor = model(ids[:, :-1], logits_to_keep=count, use_cache=False).logits[0].float()
        shortfall = (logits.amax(-1) - logits.gather(-1, ids[0, -count:, None])[:, 0]) / logits.std(-1)
        if not shortfall.max() <= SLACK:
            where = f"token {int(shortfall.argmax())} of row {row}"
            raise WrongOutput(f"{where} is {float(shortfall.max()):.2g} standard deviations below the best")
