"""n, params, penalties, logit_bias, min_new_tokens and the options of chats."""

import math
import shutil

import pytest
import torch
import transformers
from tiny_models import VOCABULARY, assert_no_page_taken, count_calls, oracle, oracle_logits, random_prompts, tokens

from torch_ferrum import LLM
from torch_ferrum.runner.engine.scheduler import Scheduler
from torch_ferrum.runner.text import TextStream

CHAT = [{"role": "user", "content": "hi"}]
PARAMS = [
    {},
    {"presence_penalty": 1.5},
    {"frequency_penalty": -0.4, "max_new_tokens": 35},
    {"logit_bias": {3: 4.0, 9: -math.inf}, "max_new_tokens": 7},
    {"logit_bias": {11: 9}, "stop_token_ids": [11], "min_new_tokens": 13},
    {"logit_bias": {3: 6, 4: 6}, "repetition_penalty": 1.4, "frequency_penalty": 0.3, "presence_penalty": -1},
    {"repetition_penalty": 1.4, "max_new_tokens": 3},
    {},
]


def assert_greedy_with(model, prompt, new, options):
    """vLLM's definitions, one step at a time."""
    stops = options.get("stop_token_ids", [])
    for count, scores in enumerate(oracle_logits(model, prompt + new[:-1])[len(prompt) - 1 :].double()):
        for token, bias in options.get("logit_bias", {}).items():
            scores[token] += bias
        if count < options.get("min_new_tokens", 0):
            scores[stops] = -math.inf
        for token in {*prompt, *new[:count]}:
            scores[token] *= options.get("repetition_penalty", 1) ** (-1 if scores[token] > 0 else 1)
        times = torch.tensor(new[:count], dtype=torch.int64).bincount(minlength=VOCABULARY)
        scores -= options.get("frequency_penalty", 0) * times + options.get("presence_penalty", 0) * (times > 0)
        assert new[count] == scores.argmax()
    assert new[-1] in stops or len(new) == options.get("max_new_tokens", 25)


@pytest.mark.parametrize("limits", [{}, {"max_batch": 3}, {"kv_cache_tokens": 96}, {"speculate": True}], ids=str)
def test_each_prompt_keeps_its_own_options_as_rows_move(load, llama, limits):
    llm, model, prompts = load(llama, **limits), oracle(llama), random_prompts(9, 3, 40, 17, 5, 20, 2, 33)
    for params in (PARAMS, PARAMS[::-1]):
        for prompt, new, own in zip(prompts, tokens(llm, prompts, 25, params=params), params, strict=True):
            assert_greedy_with(model, prompt, new, own)
    assert_no_page_taken(llm)


@pytest.mark.parametrize("least", [0, 1, 6, 21])
@pytest.mark.parametrize("drafts", [False, True])
def test_a_stop_token_comes_as_soon_as_it_may(load, llama, least, drafts):
    llm = load(llama, draft_model=llama if drafts else None)
    (new,) = tokens(llm, [[1]], 30, logit_bias={11: 100}, stop_token_ids=[11], min_new_tokens=least, temperature=1)
    assert new.index(11) == least == len(new) - 1


def test_a_stop_string_waits_for_min_new_tokens(llama):
    llm = LLM(llama, "cpu")
    (result,) = llm.generate("b", 9, logit_bias={llm.encode("x")[0]: 100}, stop="x", min_new_tokens=3)
    assert (result.text, len(result.token_ids), result.finish_reason) == ("xxx", 4, "stop")
    stream = TextStream(llm.tokenizer, ["xy"])
    for index, token in enumerate(llm.encode("xyzxy")):
        stream.push(token, may_stop=index == 4)
    assert (stream.pieces, stream.stopped) == (["xy", "z"], True)


@pytest.mark.parametrize("reuses", [True, False])
def test_n_samples_share_their_prompt_and_differ(load, llama, monkeypatch, reuses):
    llm, prompts = load(llama, reuse_prefixes=reuses), random_prompts(81, 49)
    steps = count_calls(monkeypatch, Scheduler, "advance")
    for computed in (80 + 48 + 6, 6 if reuses else 80 + 48 + 6):
        steps.clear()
        tokens(llm, prompts, 1, n=3)
        assert sum(sum(step.counts) for _, step in steps) == computed
    drawn = tokens(llm, prompts, 8, n=3, temperature=1, seed=[5, 50])
    assert drawn == tokens(llm, [prompts[0]] * 3 + [prompts[1]] * 3, 8, temperature=1, seed=[5, 6, 7, 50, 51, 52])
    assert len({tuple(each) for each in drawn + tokens(llm, prompts, 8, n=3, temperature=1)}) == 12


@pytest.fixture(scope="module")
def chatty(llama, tmp_path_factory):
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("chatty") / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    opening = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{{ mood }}"
    tokenizer.chat_template = opening + tokenizer.chat_template.replace("{{ m.content }}", "{{ m.content }}.")
    tokenizer.save_pretrained(folder)
    return LLM(folder, "cpu")


def look(at: str):
    """Looks.

    Args:
        at: Where.
    """


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"tools": [{"type": "function", "function": {"name": "add"}}, look]}, "[add][look]<user>hi.<bot>"),
        ({"chat_template_kwargs": {"mood": "calm"}}, "calm<user>hi.<bot>"),
        ({"continue_final_message": True}, "<user>hi"),
    ],
)
def test_chat_options_reach_the_template(chatty, options, expected):
    assert chatty.tokenizer.decode(chatty.encode(CHAT, **options)) == expected
    assert chatty.generate([CHAT], 1, **options)[0].prompt_token_ids == chatty.encode(expected)
    with pytest.raises(ValueError, match=f"{next(iter(options))} needs a chat, and prompt 0 is not one"):
        chatty.generate(["hi"], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n must be an integer from 1"),
        ({"n": 10**9}, "n must be an integer from 1"),
        ({"params": [{}, {}]}, "params must have one value for each of the 1 prompts"),
        ({"params": ["hot"]}, "params must hold a dict"),
        ({"params": [{"temperature": -1}]}, "prompt 0: temperature must be"),
        ({"params": [{"heat": 1}], "names": ["the first"]}, "the first: unknown option 'heat'"),
        ({"min_new_tokens": 257}, "min_new_tokens must be at most max_new_tokens"),
        ({"presence_penalty": math.nan}, "presence_penalty must be from -2 to 2"),
        ({"frequency_penalty": 3}, "frequency_penalty must be from -2 to 2"),
        ({"logit_bias": {"1": 1}}, "logit_bias must be a dict with integer token ids"),
        ({"logit_bias": {1: math.inf}}, "logit_bias must hold finite numbers or -inf"),
        ({"logit_bias": {VOCABULARY: 1}}, "logit_bias has the token id"),
        ({"tools": {"name": "add"}}, "tools must be a list"),
        ({"tools": [{"name": "add"}]}, "chat template would not show them"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "'chat_template' is not one"),
        ({"chat_template_kwargs": {"tokenize": False}}, "'tokenize' is not one"),
    ],
)
def test_bad_options_are_refused(llama, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        LLM(llama, "cpu").completions([CHAT], **options)


def test_a_stream_has_one_sample(llama):
    with pytest.raises(ValueError, match="n must be 1 in a stream"):
        LLM(llama, "cpu").stream("hi", n=2)
