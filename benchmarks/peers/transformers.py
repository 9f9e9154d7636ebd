"""transformers' own model, as a peer and as the judge of generated tokens."""

import copy
import re
from typing import Any

import torch
from torch import Tensor

from benchmarks.cases.case import WrongOutput
from torch_ferrum.runner import LLM
from torch_ferrum.runner.loader import parameters

SLACK = 0.5
"""How far a greedy token's logit may lie below the judge's best, in standard deviations. A wrong one is about 4."""


def as_modules_hold(weights: dict[str, Tensor], config: Any) -> dict[str, Tensor]:
    """Stacks the experts, and puts gated attention's gates beside their queries. It empties `weights`."""
    held = {}
    while weights:
        name = next(iter(weights))
        if expert := re.fullmatch(r"(.*\.experts)\.\d+\.(\w+)\.weight", name):
            parts = ["down"] if expert[2] == "down_proj" else ["gate", "up"]
            names = (f"{expert[1]}.{at}.{part}_proj.weight" for at in range(config.num_experts) for part in parts)
            stack = _joined([weights.pop(each) for each in names])
            held[f"{expert[1]}.{'_'.join(parts)}_proj"] = stack.unflatten(0, (config.num_experts, -1))
        elif ".q_proj." in name and (gates := name.replace("q_proj", "q_gate_proj")) in weights:
            heads = [weights.pop(each).unflatten(0, (config.num_attention_heads, -1)) for each in (name, gates)]
            held[name] = torch.cat(heads, 1).flatten(0, 1)
        else:
            held[name] = weights.pop(name)
    return held


def _joined(matrices: list[Tensor]) -> Tensor:
    """One below the other. Those of a loaded model lie so already, and a copy might not fit."""
    first = matrices[0]
    offsets = [each.storage_offset() - first.storage_offset() - at * first.numel() for at, each in enumerate(matrices)]
    if any(offsets) or not first.is_contiguous() or matrices[-1].untyped_storage() is not first.untyped_storage():
        return torch.cat(matrices)
    return first.as_strided((len(matrices) * len(first), first.shape[1]), first.stride())


def twin(llm: LLM, dtype: torch.dtype | None = None) -> Any:
    """The same model. Float weights that have the dtype already are the very same memory."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(llm.config, dtype=(dtype := dtype or llm.dtype))
    named = parameters.float_weights(llm._model)
    weights = as_modules_hold({name: weight.to(dtype) for name, weight in named}, llm.config)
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


def with_compiled_layers(model: Any) -> Any:
    """For prefill, which `generate` never compiles. Layers of one kind share their code."""
    compiled = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    for layer in compiled.model.layers:
        layer.compile(dynamic=False)

    def first_tokens(prompts: list[list[int]], count: int) -> list[list[int]]:
        ids = torch.tensor(prompts, device=model.device)
        return compiled(ids, use_cache=False, logits_to_keep=1).logits.argmax(-1).tolist()

    return first_tokens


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
