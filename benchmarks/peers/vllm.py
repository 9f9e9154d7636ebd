"""vLLM as one of the engines. It keeps its defaults, but gets ferrum's KV cache size and batch limit."""

import importlib
import importlib.util
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from benchmarks.engines.workloads import Requests

NAME, INVARIANT = "vllm", "vllm-invariant"
_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}


class Engine:
    def __init__(self, device: torch.device, batch_invariant: bool = False) -> None:
        self._device, self._batch_invariant = device, batch_invariant

    def import_library(self) -> None:
        os.environ.update(_ENVIRONMENT, VLLM_BATCH_INVARIANT=str(int(self._batch_invariant)))
        if index := self._device.index:  # vLLM takes the first GPU that it sees
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
        library = importlib.import_module(NAME)
        self._make, self._params = library.LLM, library.SamplingParams

    def load(self, folder: Path, cache_tokens: int, cache_bytes: int) -> None:
        # With a cache of a given size, the share of memory is only what must be free at the start.
        memory = {"kv_cache_memory_bytes": cache_bytes, "gpu_memory_utilization": 0.05}
        options: dict[str, object] = {"skip_tokenizer_init": True, "language_model_only": True}
        # Newer transformers drop these keys of Gemma 4's config, which vLLM 0.26 reads.
        config = json.loads((folder / "config.json").read_text())
        dropped = {name: config[name] for name in ("global_head_dim", "num_global_key_value_heads") if name in config}
        options |= {"hf_overrides": dropped} if dropped else {}
        # For Gemma 4's heads of 512, vLLM picks FlashAttention-4 whether or not its compiler is installed.
        if "global_head_dim" in config and not importlib.util.find_spec("cutlass"):
            options["attention_backend"] = "TRITON_ATTN"
        # For DeltaNet on Hopper, vLLM picks FlashInfer whether or not it is installed.
        options |= {} if importlib.util.find_spec("flashinfer") else {"gdn_prefill_backend": "triton"}
        self._llm = self._make(str(folder), dtype="bfloat16", max_num_seqs=256, **options, **memory)

    def generate(self, requests: "Requests") -> list[list[int]]:
        options = requests.options | {"ignore_eos": True, "detokenize": False}
        params = [self._params(max_tokens=count, **options) for count in requests.counts]
        prompts = [{"prompt_token_ids": prompt} for prompt in requests.prompts]
        results = self._llm.generate(prompts, params, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]


def offer(device: torch.device) -> dict[str, Engine]:
    """The engine under its name, or nothing where vLLM cannot run."""
    return {NAME: Engine(device)} if device.type == "cuda" and importlib.util.find_spec(NAME) else {}
