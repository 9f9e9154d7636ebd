"""Tensor parallelism among CPU processes on the loopback interface."""

import multiprocessing
import os
import re
import subprocess
import sys
import types
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch
from gguf_files import write
from quantized_models import assert_close_to, held_weights, oracle_with
from safetensors.torch import load_file
from test_gguf import MIXED
from test_gpt_oss import to_mxfp4
from test_quantized_checkpoints import convert
from tiny_models import (
    FAMILIES,
    LIMITS,
    add_predictor,
    config_of,
    edit_config,
    every_expert,
    random_prompts,
    save,
    tokens,
)

from torch_ferrum import LLM
from torch_ferrum.runner.engine import cascade
from torch_ferrum.runner.models.families import architecture_of
from torch_ferrum.runner.parallel.shards import Shard

PROMPTS = random_prompts(1, 17, 45)
ON_EVERY_RANK = re.compile(r"\.per_layer_|_a_proj|hyper_connection|indexer|\.ple\.(?!ple_embedding)")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def join(store, rank, count):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", store.as_uri(), rank=rank, world_size=count)


class Team:
    """Processes that stay, since starting one takes longer than a test."""

    def __init__(self, folder, count):
        spawn = multiprocessing.get_context("spawn")
        self.ranks = [ProcessPoolExecutor(1, spawn, join, (folder / "store", rank, count)) for rank in range(count)]

    def start(self, function, *args, **kwargs):
        return [rank.submit(function, *args, **kwargs) for rank in self.ranks]

    def run(self, function, *args, **kwargs):
        return [job.result(timeout=120) for job in self.start(function, *args, **kwargs)]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for rank in self.ranks:
            for process in (rank._processes or {}).values():
                process.kill()
            rank.shutdown()


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Team(tmp_path_factory.mktemp("pair"), 2) as team:
        yield team


def outputs(folder, **settings):
    llm = LLM(folder, "cpu", **LIMITS, **settings)
    sampled = tokens(llm, PROMPTS, 9, temperature=1, seed=1, repetition_penalty=1.2)
    return (tokens(llm, PROMPTS, 20), sampled), llm.logits(PROMPTS[2]).tolist(), llm.model.weight_bytes


def assert_quantized_like_one_process(team, folder, model, **settings):
    """The CPU rounds activations to 8 bits, so that sums in another order move the logits. `model` is the judge."""
    *_, whole = outputs(folder, **settings)
    return [held / whole for held in team.run(check_against, model, folder, **settings)]


def check_against(model, folder, **settings):
    llm = LLM(folder, "cpu", tensor_parallel=True, **LIMITS, **settings)
    assert_close_to(llm, model)
    return llm.model.weight_bytes


def assert_like_one_process(team, folder, **settings):
    expected, exact, whole = outputs(folder, **settings)
    results = team.run(outputs, folder, tensor_parallel=True, **settings)
    for new_tokens, logits, _ in results:
        assert new_tokens == expected
        torch.testing.assert_close(torch.tensor(logits), torch.tensor(exact), atol=5e-4, rtol=1e-4)
    return [held / whole for _, _, held in results]


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_give_the_same_tokens_with_half_the_weights(family, pair, tmp_path):
    stored = load_file(save(tmp_path, family) / "model.safetensors")
    uncut = sum(each.nbytes for name, each in stored.items() if ON_EVERY_RANK.search(name))
    assert max(assert_like_one_process(pair, tmp_path)) < 0.51 + uncut / 2 / sum(x.nbytes for x in stored.values())


def test_norms_over_all_heads_count_a_copied_head_once(pair, tmp_path):
    assert_like_one_process(pair, save(tmp_path, "olmo3", num_key_value_heads=1))


@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 1), (6, 3)])
def test_sizes_that_do_not_halve(heads, kv_heads, pair, tmp_path):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": 48}
    assert_like_one_process(pair, save(tmp_path, "llama-biased", intermediate_size=70, vocab_size=333, **sizes))


@pytest.mark.parametrize("name", ["gptq-v1", "gptq-act-order", "gptq-8-bits-by-row", "awq", "fp8-block"])
def test_quantized_checkpoints(name, pair, tmp_path):
    sizes = {"intermediate_size": 512, "num_attention_heads": 16}
    model = oracle_with(save(tmp_path / "float", **sizes), convert(save(tmp_path, **sizes), name))
    assert max(assert_quantized_like_one_process(pair, tmp_path, model)) < 0.51


def test_experts_in_act_order(pair, tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 96, "intermediate_size": 128, **every_expert("qwen3_moe")}
    weights = convert(save(tmp_path, "qwen3_moe", **sizes), "gptq-act-order")
    model = oracle_with(save(tmp_path / "float", "qwen3_moe", **sizes), weights)
    assert_quantized_like_one_process(pair, tmp_path, model)


def test_gpt_oss_in_mxfp4(pair, tmp_path):
    model = to_mxfp4(save(tmp_path, "gpt_oss", intermediate_size=192, **every_expert("gpt_oss")))
    assert_quantized_like_one_process(pair, tmp_path, model)


@pytest.mark.parametrize("family", ["phi3", "gemma4_text"])
def test_packed_projections_in_one_piece_and_embeddings_for_each_layer(family, pair, tmp_path):
    save(tmp_path, family, intermediate_size=128, initializer_range=0.05)
    model = oracle_with(tmp_path, held_weights(LLM(tmp_path, "cpu", quantize="int4", **LIMITS)))
    assert_quantized_like_one_process(pair, tmp_path, model, quantize="int4")


def test_heads_that_split_within_a_group(pair, tmp_path):
    save(tmp_path, "qwen3", intermediate_size=256, head_dim=48, num_attention_heads=2)
    model = oracle_with(tmp_path, held_weights(LLM(tmp_path, "cpu", quantize="int4", **LIMITS)))
    assert_quantized_like_one_process(pair, tmp_path, model, quantize="int4")


def test_a_gguf_file_of_mixed_types(pair, tmp_path):
    folder = save(tmp_path, intermediate_size=128)
    model = oracle_with(folder, write(folder, tmp_path / "model.gguf", "Q4_0", MIXED))
    assert max(assert_quantized_like_one_process(pair, tmp_path / "model.gguf", model)) < 0.52


def updated(folder, state):
    """Also shows that the ranks stay in step when one alone is given a bad or another weight."""
    llm = LLM(folder, "cpu", tensor_parallel=True, **LIMITS)
    tokens(llm, PROMPTS, 2)
    for value in (float("nan"), 1.0):
        with pytest.raises(ValueError, match=r"must be finite|needs the same new weights"):
            llm.update_weights({"model.norm.weight": torch.full((64,), value if llm._ranks.index else 0.0)})
    llm.update_weights(load_file(state))
    return tokens(llm, PROMPTS, 9)


@pytest.mark.parametrize("family", ["llama-biased", "qwen3_5_moe_text"])
def test_each_rank_keeps_its_part_of_new_weights(family, pair, tmp_path):
    old, new = save(tmp_path / "old", family), save(tmp_path / "new", family, initializer_range=0.2)
    expected = tokens(LLM(new, "cpu", **LIMITS), PROMPTS, 9)
    assert pair.run(updated, old, new / "model.safetensors") == [expected] * 2


def test_quantized_experts(pair, tmp_path):
    save(
        tmp_path,
        "qwen3_5_moe_text",
        **every_expert("qwen3_5_moe_text"),
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    )
    model = oracle_with(tmp_path, held_weights(LLM(tmp_path, "cpu", quantize="int8", **LIMITS)))
    assert max(assert_quantized_like_one_process(pair, tmp_path, model, quantize="int8")) < 0.51


def test_a_draft_model(pair, llama):
    assert_like_one_process(pair, llama, draft_model=llama)


def test_multi_token_prediction(pair, tmp_path):
    assert_like_one_process(pair, add_predictor(save(tmp_path, "qwen3_5_moe_text")), speculate=True)


def with_shared_prefixes(folder, **settings):
    """Sharing saves a rank with one KV head 8 KiB, and a rank with two 16 KiB. It would reorder the tokens."""
    prefix, *tails = random_prompts(32, 3, 9, 5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cascade, "WORTHWHILE_BYTES", 12 << 10)
        return tokens(LLM(folder, "cpu", **LIMITS, **settings), [prefix + tails[0], tails[1], prefix + tails[2]], 9)


def test_ranks_with_unequal_parts_group_requests_alike(pair, tmp_path):
    save(tmp_path, num_attention_heads=6, num_key_value_heads=3, hidden_size=48)
    assert pair.run(with_shared_prefixes, tmp_path, tensor_parallel=True) == [with_shared_prefixes(tmp_path)] * 2


def costs(folder):
    return LLM(folder, "cpu", tensor_parallel=True, draft_model=folder / "draft", **LIMITS)._engine._costs


def test_ranks_with_unequal_parts_plan_drafts_by_the_same_costs(pair, tmp_path):
    save(tmp_path, num_attention_heads=6, num_key_value_heads=3, hidden_size=48)
    save(tmp_path / "draft")
    first, second = pair.run(costs, tmp_path)
    assert first == second


def disagree(folder):
    rank, llm = torch.distributed.get_rank(), LLM(folder, "cpu", tensor_parallel=True, **LIMITS)
    with pytest.raises(ValueError, match="every rank needs the same prompts and options, but rank 1 differs"):
        llm.generate([[1, rank]], 3)
    with pytest.raises(ValueError, match="every rank needs the same model and settings"):
        LLM(folder, "cpu", tensor_parallel=True, max_batch=1 + rank)
    with ThreadPoolExecutor(1) as thread, pytest.raises(RuntimeError, match="only the thread that made the LLM"):
        thread.submit(llm.generate, [[1]]).result()
    with llm.model.norm.register_forward_hook(lambda *args: None) as hook:
        if rank:
            hook.remove()
        with pytest.raises(ValueError, match="every rank needs the same use of hooks"):
            llm.generate([[1]], 3)
    torch.manual_seed(rank)
    return "".join(llm.stream("hi", 30, temperature=2, stop={"never", "said", "at all"}))


def test_ranks_that_differ_get_an_error_and_agree_on_seeds(pair, llama):
    first, second = pair.run(disagree, llama)
    assert first == second


def with_options(folder, **settings):
    llm = LLM(folder, "cpu", **LIMITS, **settings)
    params = [{"regex": "[0-9]{3,9}"}, {"n": 2, "frequency_penalty": 1}, {"logit_bias": {3: 2}, "min_new_tokens": 4}]
    results = llm.generate(PROMPTS, 9, params=params, temperature=1, seed=1, logprobs=1)
    values = [value for each in (*llm.score(PROMPTS, PROMPTS), *(each.logprobs for each in results)) for value in each]
    if settings:
        with pytest.raises(RuntimeError, match="asyncio does not work with tensor_parallel"):
            llm.astream("hi")
        with ThreadPoolExecutor(1) as thread, pytest.raises(RuntimeError, match="only the thread that made the LLM"):
            thread.submit(llm.stream("hi").close).result()
    return [result.token_ids for result in results], values


def test_scores_constraints_and_options(pair, folder):
    edit_config(folder, eos_token_id=300)
    expected, exact = with_options(folder)
    assert pair.run(with_options, folder, tensor_parallel=True) == [(expected, pytest.approx(exact, abs=1e-3))] * 2


def die_in_the_middle(folder):
    for _ in LLM(folder, "cpu", tensor_parallel=True, **LIMITS).stream("hi", 500):
        if torch.distributed.get_rank():
            os._exit(1)


def test_a_dead_rank_ends_the_others_with_an_error(llama, tmp_path):
    with Team(tmp_path, 2) as team, pytest.raises(ConnectionError, match="another rank"):
        team.start(die_in_the_middle, llama)[0].result(timeout=120)


def under_torchrun(*command):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return subprocess.check_output([*torchrun, *rendezvous, *command], env=os.environ | LOOPBACK, timeout=120).decode()


def test_the_command_under_torchrun(llama):
    command = ["-m", "torch_ferrum", "generate", "hi", "--raw", f"--model={llama}", "--device=cpu", "--tensor-parallel"]
    assert under_torchrun(*command) == LLM(llama, "cpu").generate("hi")[0].text + "\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_threads_of_our_group_end_before_python_does(llama):
    program = f"""
import atexit, glob, pathlib
def show():
    print(sum("gloo" in pathlib.Path(name).read_text() for name in glob.glob("/proc/self/task/*/comm")) > 0)
atexit.register(show)
import torch_ferrum
llm = torch_ferrum.LLM({str(llama)!r}, "cpu", tensor_parallel=True)
llm.generate([[1, 2, 3]], 3)
show()
"""
    output = under_torchrun("--no-python", sys.executable, "-c", program)
    assert (output.count("True"), output.count("False")) == (2, 2)


@pytest.mark.parametrize(("count", "heads"), [(3, [2, 1, 1]), (4, [1, 1, 1, 1])])
def test_more_ranks_than_kv_heads(count, heads):
    whole = architecture_of(config_of())
    shapes = [Shard(whole, {}, types.SimpleNamespace(index=index, count=count)).shape for index in range(count)]
    assert [(shape.heads, shape.kv_heads) for shape in shapes] == [(each, 1) for each in heads]


def test_what_cannot_be_split(llama):
    with pytest.raises(ValueError, match="5 ranks are too many for this model"):
        Shard(architecture_of(config_of()), {}, types.SimpleNamespace(index=0, count=5))
    with pytest.raises(ValueError, match="start the program with torchrun"):
        LLM(llama, "cpu", tensor_parallel=True)
