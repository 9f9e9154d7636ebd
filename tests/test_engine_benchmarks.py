"""Whole engines get the same files and work, and one that fails costs only its own figures."""

import multiprocessing
import os
import re
import time
from types import SimpleNamespace

import pytest
import torch
import transformers

from benchmarks import engines, published
from benchmarks.cases.case import WrongOutput
from benchmarks.engines.fleet import Fleet
from benchmarks.engines.remote import Remote
from benchmarks.engines.workloads import WORKLOADS, Requests
from benchmarks.options import Options
from benchmarks.peers import vllm
from benchmarks.random_safetensors import DEVIATION, Checkpoint
from benchmarks.report import OURS, Row
from torch_ferrum import LLM
from torch_ferrum.runner.engine.kv_cache import cache_bytes
from torch_ferrum.runner.loader import parameters

CPU = torch.device("cpu")
STAND_IN_FOR_VLLM = '''
"""Right for one prompt, wrong for 16, and dead for 64."""
import os
from types import SimpleNamespace as SamplingParams

import torch_ferrum

class LLM:
    def __init__(self, model, **settings):
        self.llm = torch_ferrum.LLM(model, "cpu")

    def generate(self, prompts, params, use_tqdm):
        if len(prompts) == 64:
            os._exit(1)
        prompts, counts = [each["prompt_token_ids"] for each in prompts], [each.max_tokens for each in params]
        answers = [result.token_ids for result in self.llm.generate(prompts, counts, ignore_eos=True)]
        answers = [[token ^ (len(prompts) == 16) for token in answer] for answer in answers]
        return [SamplingParams(outputs=[SamplingParams(token_ids=answer)]) for answer in answers]
'''


@pytest.mark.parametrize(
    "name", ["tiny", "tiny-hybrid", "tiny:FP8", "tiny-moe:GPTQ", "tiny-qwen2:AWQ", "tiny-qwen2:BLOCK-FP8"]
)
def test_each_format_holds_weights_of_the_same_size(name, tmp_path):
    checkpoint = Checkpoint.named(name)
    checkpoint.write(tmp_path, CPU)
    weights = dict(parameters.float_weights(LLM(tmp_path, CPU).model))
    matrices = [weight.float() for key, weight in weights.items() if key.endswith("_proj.weight")]
    assert [float(each.std()) for each in matrices] == pytest.approx([DEVIATION] * len(matrices), rel=0.1)
    assert max(abs(float(each.mean())) for each in matrices) < DEVIATION / 10
    assert checkpoint.weight_bytes == pytest.approx(sum(file.stat().st_size for file in tmp_path.iterdir()), rel=0.1)


@pytest.mark.parametrize("name", ["llama-9b", "tiny:EXL2", "tiny:GPTQ"])
def test_a_model_that_cannot_be_written_is_refused(name):
    with pytest.raises(ValueError, match=name):
        Checkpoint.named(name)


def test_the_workloads_count_the_right_tokens():
    assert sum(WORKLOADS["mixed"].lengths) == 200_042
    counted = [WORKLOADS[name].counted_tokens for name in ("mixed", "shared-prefix", "prefill-2048", "decode-16")]
    assert counted == [62_602, 128 * 128, 2048, 16 * 127]
    first, second = (WORKLOADS["shared-prefix"].requests(512, seed).prompts for seed in "ab")
    assert first[0][:4000] == first[1][:4000] != second[0][:4000]
    assert len(set(map(tuple, first))) == 128


def test_answers_that_stop_count_for_their_length():
    requests = Requests([[5], [6]], [4, 4], 1, stop_token_ids=[0])

    def seconds(*answers):
        return engines._generate(SimpleNamespace(call=lambda *_: (answers, 3)), requests)[1]

    assert seconds([1, 2, 3, 4], [1, 0]) == 4
    for wrong in ([1, 2], [1, 0, 3, 4], [1, 2, 3, 4, 0]):
        with pytest.raises(WrongOutput):
            seconds([1, 2, 3, 4], wrong)


@pytest.mark.parametrize(("gigabytes", "waves"), [(150, [2, 3]), (85, [1] * 5), (24, [1] * 5)])
def test_as_many_models_load_at_once_as_fit(gigabytes, waves, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, gigabytes * 10**9))
    fleet, waiting = Fleet(torch.device("cuda"), tmp_path, {}, 1), list(map(Checkpoint.named, engines.GPU_MODELS))
    for checkpoint in waiting:
        fleet.add(checkpoint, {vllm.NAME: None})
    for count in waves:
        assert fleet._as_many_as_fit(waiting) == waiting[:count]
        del waiting[:count]
    assert not waiting


def test_a_process_that_hangs_is_ended(tmp_path):
    remote = Remote(SimpleNamespace(getpid=os.getpid, sleep=time.sleep), tmp_path / "log", timeout=60)
    process, _ = remote.call("getpid")
    remote._timeout = 0.1
    with pytest.raises(RuntimeError, match="no result within"):
        remote.call("sleep", 60)
    assert process not in [child.pid for child in multiprocessing.active_children()]


def test_each_engines_invariant_mode_is_a_further_peer(monkeypatch):
    monkeypatch.setattr(vllm, "offer", lambda device: {vllm.NAME: vllm.Engine(device)})
    fleet = Fleet(CPU, None, {"max_batch": 4}, 1)
    next(engines.jobs(Options(CPU), ["tiny"], fleet, batch_invariant=True))
    (contenders,) = fleet._contenders.values()
    assert list(contenders) == [OURS, "vllm", "vllm-invariant", "ferrum-invariant"]
    assert contenders["ferrum-invariant"]._settings == {"max_batch": 4, "batch_invariant": True}
    assert (contenders["vllm"]._batch_invariant, contenders["vllm-invariant"]._batch_invariant) == (False, True)


def test_a_peer_is_timed_checked_and_survived(tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text(STAND_IN_FOR_VLLM)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(vllm, "offer", lambda device: {vllm.NAME: vllm.Engine(device)})
    options, fleet = Options(CPU, 1, [re.compile("decode-(1|16|64)$")]), Fleet(CPU, tmp_path, {}, 120)
    rows = []
    try:
        for job in engines.jobs(options, ["tiny"], fleet):
            rows.append(Row(job.name))
            job.run(rows[-1])
    finally:
        for engine in fleet.engines(Checkpoint.named("tiny")).values():
            engine.close()
    load, right, wrong, dead = rows
    assert (load.errors, set(load.figures)) == ({}, {OURS, vllm.NAME})
    assert (right.errors, len([note for note in right.notes if "of 128 tokens best" in note])) == ({}, 2)
    assert list(wrong.errors) == ["vllm's tokens"]
    assert list(dead.errors) == [vllm.NAME] and "died" in dead.errors[vllm.NAME]
    assert vllm.NAME not in dead.figures and "tokens best" in dead.notes[0]


@pytest.mark.filterwarnings("error:the config has no place")
def test_a_published_config_gives_a_checkpoint_that_loads(tmp_path, monkeypatch):
    own = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 32, "num_experts": 8, "vocab_size": 64}
    own |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    config = published.CONFIGS["gemma4-26b-a4b"] | own | {"num_kv_shared_layers": 2}
    monkeypatch.setitem(published.CONFIGS, "gemma4-tiny", config)
    (checkpoint := published.PublishedCheckpoint.named("gemma4-tiny:FP8")).write(tmp_path, CPU)
    llm = LLM(tmp_path, "cpu")
    assert llm.logits([1, 2, 3]).isfinite().all()
    assert cache_bytes(llm.model, pages=1) == 16 * 2 * checkpoint.shape.cached_per_token


@pytest.mark.filterwarnings("error:the config has no place")
@pytest.mark.parametrize("name", ["glm-4.7-flash", "qwen3.8-flash-next"])
def test_latent_and_sparse_attention_load_too(name, tmp_path, monkeypatch):
    if (config := published.CONFIGS[name])["model_type"] not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    own = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 32, "num_hidden_layers": 4}
    own |= {"num_attention_heads": 2, "num_key_value_heads": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
    own |= {"num_experts": 10, "n_routed_experts": 4, "vocab_size": 64, "eos_token_id": 2, "ngram_vocab_size_base": 9}
    monkeypatch.setitem(published.CONFIGS, "tiny", config | own)
    published.PublishedCheckpoint.named("tiny:FP8").write(tmp_path, CPU)
    assert LLM(tmp_path, "cpu").logits([1, 2, 3]).isfinite().all()


def test_gpt_oss_is_written_in_mxfp4(tmp_path, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64, "head_dim": 16}
    monkeypatch.setitem(published.CONFIGS, "tiny", published.CONFIGS["gpt-oss-20b"] | sizes)
    (checkpoint := published.PublishedCheckpoint.named("tiny")).write(tmp_path, CPU)
    llm = LLM(tmp_path, "cpu")
    assert llm._model.layers[0].mlp.experts.down_proj.layout == "mxfp4-g64-s32"
    assert llm._model.weight_bytes == checkpoint.weight_bytes
    assert llm.logits([1, 2, 3]).isfinite().all()
