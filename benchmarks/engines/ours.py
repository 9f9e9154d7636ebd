"""ferrum as one of the engines."""

from pathlib import Path
from typing import Any

import torch

from benchmarks.engines.workloads import Requests

INVARIANT = "ferrum-invariant"


class Engine:
    def __init__(self, device: torch.device, settings: dict[str, Any]) -> None:
        self._device, self._settings = device, settings

    def import_library(self) -> None:
        from torch_ferrum import LLM

        self._make = LLM

    def load(self, folder: Path, cache_tokens: int, cache_bytes: int) -> None:
        self._llm = self._make(folder, self._device, **{"kv_cache_tokens": cache_tokens, **self._settings})

    def generate(self, requests: Requests) -> list[list[int]]:
        results = self._llm.generate(requests.prompts, requests.counts, **requests.options, ignore_eos=True)
        return [result.token_ids for result in results]

    def ranks(self, prompt: list[int], answer: list[int]) -> list[int]:
        """For each token of the answer, how many had a higher logit. NaN counts as higher."""
        logits = self._llm.logits(prompt + answer[:-1])[-len(answer) :].clone()
        torch.cuda.empty_cache()  # a long prompt's logits take gigabytes, which the other engines may need
        chosen = logits.gather(1, torch.tensor(answer, device=logits.device)[:, None])
        return (~(logits <= chosen)).sum(1).tolist()
