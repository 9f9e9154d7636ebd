import json
import math

import openai
import pytest
import serving
import tiny_models
import torch
from serving import END, NAME, complete

PROMPT = "Où est"


def joined(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    assert [bool(choice.finish_reason) for choice in choices] == [False] * (len(choices) - 1) + [True]
    return "".join(choice.text for choice in choices)


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(NAME).id] == [NAME]
    for ask in (lambda: client.models.retrieve("other"), lambda: complete(client, model="other")):
        with pytest.raises(openai.NotFoundError) as caught:
            ask()
        assert caught.value.code == "model_not_found"


@pytest.mark.parametrize("prompt", [PROMPT, [PROMPT, "b"], [5, 6], [[5, 6], [7]]])
def test_every_form_of_prompt(client, llm, prompt):
    prompts = [prompt] if prompt in (PROMPT, [5, 6]) else prompt
    expected = llm.generate(prompts, 16, n=2, temperature=1, seed=3)
    reply = client.completions.create(model=NAME, prompt=prompt, n=2, seed=3)
    assert [(each.index, each.text, each.finish_reason) for each in reply.choices] == [
        (index, each.text, each.finish_reason) for index, each in enumerate(expected)
    ]
    counts = sum(len(llm.encode(each)) for each in prompts), sum(len(each.token_ids) for each in expected)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        *counts,
        sum(counts),
    )

    chunks = list(complete(client, prompt, stream=True, n=2, seed=3, stream_options={"include_usage": True}))
    assert [joined(chunks, index) for index in range(len(expected))] == [each.text for each in expected]
    assert [chunk.usage for chunk in chunks] == [None] * (len(chunks) - 1) + [reply.usage]
    assert (chunks[-1].choices, len({chunk.id for chunk in chunks})) == ([], 1)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"temperature": 0.5, "top_p": 0.6}, None),
        ({"top_k": 3, "min_p": 0.2, "repetition_penalty": 2}, None),
        ({"temperature": 0, "presence_penalty": -2, "frequency_penalty": -1}, None),
        ({"top_p": 0}, {"temperature": 0}),
        ({"logit_bias": {"70": 100}}, {"logit_bias": {70: 100}}),
        ({"logit_bias": {"70": 100}, "stop_token_ids": [70], "min_tokens": 5}, {"min_new_tokens": 5}),
    ],
)
def test_sampling_settings_reach_the_model(client, llm, fields, options):
    if "min_tokens" in fields:
        options |= {"logit_bias": {70: 100}, "stop_token_ids": [70]}
    (expected,) = llm.generate([PROMPT], 16, **{"temperature": 1, "seed": 1} | (options or fields))
    assert (
        complete(client, seed=1, **fields).choices[0].text == expected.text != complete(client, seed=1).choices[0].text
    )


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"do_sample": True, "temperature": 0.3, "top_k": 4, "repetition_penalty": 3.0}, None),
        ({"do_sample": False, "temperature": 2.0}, {"temperature": 0}),
    ],
)
def test_what_a_request_leaves_out_comes_from_the_generation_config(tmp_path, config, options):
    llm = serving.load(serving.save_model(tmp_path, **config, max_new_tokens=7))
    options = options or {name: value for name, value in config.items() if name != "do_sample"}
    with serving.client_of(llm) as client:
        for given in ({}, {"temperature": 1.5}):
            (expected,) = llm.generate([PROMPT], 16, seed=1, **options | given)
            assert complete(client, seed=1, top_k=None, **given).choices[0].text == expected.text
        assert serving.chat(client, ignore_eos=True).usage.completion_tokens == 7


def test_a_stop_string_is_left_out(client):
    fields = {"seed": 2, "max_tokens": 60, "ignore_eos": True}
    text = complete(client, **fields).choices[0].text
    stop = next(text[at : at + 3] for at in range(5, len(text)) if text[at : at + 3].isascii())
    (choice,) = complete(client, stop=stop, **fields).choices
    assert (choice.text, choice.finish_reason) == (text.partition(stop)[0], "stop")
    assert joined(list(complete(client, stream=True, stop=["never", stop], **fields))) == choice.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("new", [0, 5])
def test_echoed_logprobs_are_those_of_transformers(client, llm, checkpoint, stream, new):
    reply = complete(client, stream=stream, echo=True, logprobs=2, max_tokens=new, temperature=0)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    table = {name: [x for each in choices for x in getattr(each.logprobs, name)] for name, _ in choices[0].logprobs}
    (result,) = llm.generate([PROMPT], new)
    assert "".join(choice.text for choice in choices) == PROMPT + result.text
    assert table["tokens"][:7] == ["O", r"bytes:\xc3", r"bytes:\xb9", " ", "e", "s", "t"]
    assert table["text_offset"][:8] == [0, 1, 1, 2, 3, 4, 5, 6][: 7 + new]
    assert table["token_logprobs"][0] is table["top_logprobs"][0] is None

    ids = result.prompt_token_ids + result.token_ids
    expected = tiny_models.oracle_logits(tiny_models.oracle(checkpoint), ids)[:-1].log_softmax(1)
    assert table["token_logprobs"][1:] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-3)
    best = torch.tensor([list(top.values())[:2] for top in table["top_logprobs"][1:]])
    torch.testing.assert_close(best, expected.topk(2).values, atol=1e-3, rtol=0)
    assert [top[token] for token, top in zip(table["tokens"][1:], table["top_logprobs"][1:], strict=True)] == table[
        "token_logprobs"
    ][1:]


def test_the_end_token_has_a_logprob(client, llm):
    """Evaluation harnesses ask for one new token, and drop the last entry."""
    bias = {llm.tokenizer.eos_token_id: 100}
    (choice,) = complete(client, [64, 65], echo=True, logprobs=0, max_tokens=1, logit_bias=bias).choices
    assert (choice.text, choice.logprobs.tokens, choice.finish_reason) == ("ab", ["a", "b", END], "stop")
    assert math.isfinite(choice.logprobs.token_logprobs[-1])


def test_a_response_format(client):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    reply = complete(client, response_format={"type": "json_schema", "json_schema": {"schema": schema}}, max_tokens=20)
    assert [type(item) for item in json.loads(reply.choices[0].text)] == [bool, bool]
