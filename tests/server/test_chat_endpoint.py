import itertools
import json
import random
from typing import Literal

import openai
import pydantic
import pytest
import serving
import tiny_models
import transformers
from packaging.version import Version
from serving import CHAT, NAME, chat, streamed_chat

from torch_ferrum import LLM
from torch_ferrum.server.replies import ReplyParser, template_of


class Place(pydantic.BaseModel):
    city: Literal["Zürich", "</tool_call>", "<think>"]


class Weather(pydantic.BaseModel):
    place: Place
    hourly: bool


STRICT = openai.pydantic_function_tool(Weather, name="weather")
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": STRICT["function"]["parameters"]}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "w", "schema": STRICT["function"]["parameters"]}}
NO_THOUGHT = {"reasoning_effort": "none"}


class Scripted(LLM):
    """Says what the test wants it to."""

    script = ""

    def astream(self, prompt, **options):
        return super().astream(prompt, **options, choices=[self.script])

    def agenerate(self, prompts, **options):
        return super().agenerate(prompts, **options, choices=[self.script])


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    llm = serving.load(serving.save_model(tmp_path_factory.mktemp("scripted"), tags=[]), Scripted)
    with serving.client_of(llm) as client:
        yield llm, client


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A model without a response template, whose chat template knows nothing of tools."""
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content[:60] }}{% endfor %}<bot>"
    llm = serving.load(serving.save_model(tmp_path_factory.mktemp("plain"), "llama", [], template))
    with serving.client_of(llm) as client:
        yield llm, client


def summary(choice):
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]
    return getattr(choice.message, "reasoning_content", ""), choice.message.content or "", calls, choice.finish_reason


def both_ways(client, **fields):
    """Each choice's reasoning, content, calls and finish reason, which streaming must not change."""
    whole, streamed = ([summary(each) for each in ask(client, **fields).choices] for ask in (chat, streamed_chat))
    assert whole == streamed
    return whole


def call_text(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def token_bias(llm, **biases):
    return {llm.tokenizer.convert_tokens_to_ids(token): bias for token, bias in biases.items()}


def test_answers_are_those_of_generate(plain):
    llm, client = plain
    expected = llm.generate([CHAT], 20, n=3, temperature=1, seed=5)
    assert both_ways(client, n=3, seed=5, max_completion_tokens=20) == [
        ("", each.text, [], each.finish_reason) for each in expected
    ]


def test_only_a_continued_message_starts_with_a_space(plain):
    llm, client = plain
    fields = {"max_tokens": 2, "logit_bias": {llm.encode(" ")[0]: 100}}
    assert both_ways(client, **fields) == [("", " ", [], "length")]
    begun = [*CHAT, {"role": "assistant", "content": "It"}]
    assert both_ways(client, messages=begun, continue_final_message=True, **fields) == [("", "  ", [], "length")]


def test_without_max_tokens_an_answer_may_fill_the_context(client, llm):
    reply = chat(client, [{"role": "user", "content": "x" * 600}], ignore_eos=True)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (llm.context_length + 1, "length")


@pytest.mark.parametrize("ask", [chat, streamed_chat])
def test_logprobs(plain, ask):
    llm, client = plain
    (expected,) = llm.generate([CHAT], 12, temperature=1, seed=1, logprobs=3)
    (choice,) = ask(client, seed=1, max_tokens=12, logprobs=True, top_logprobs=3).choices
    entries = choice.logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == choice.message.content
    assert [entry.logprob for entry in entries] == pytest.approx(expected.logprobs, abs=1e-4)
    for entry, best in zip(entries, expected.top_logprobs, strict=True):
        assert [each.logprob for each in entry.top_logprobs] == pytest.approx(list(best.values()), abs=1e-4)
    ended = ask(client, logprobs=True, logit_bias={llm.tokenizer.eos_token_id: 100})
    assert ended.choices[0].logprobs.content == []


def test_what_the_chat_template_gets(client, llm, monkeypatch):
    calls = tiny_models.count_calls(monkeypatch, llm, "agenerate")
    reply = chat(client, tools=[CLOCK], tool_choice="required", parallel_tool_calls=False, **NO_THOUGHT)
    message = reply.choices[0].message
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        message,
        {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "noon"},
    ]
    chat(client, messages, tools=[CLOCK], max_tokens=1, chat_template_kwargs={"enable_thinking": True})
    turns = ["tools\nclock", "system\nab", "assistant\n[clock {}]", "tool\nnoon"]
    expected = "".join(f"<|im_start|>{turn}<|im_end|>" for turn in turns) + "<|im_start|>assistant\n<think>\n"
    assert llm.tokenizer.decode(calls[-1][0][0]) == expected


TWO_CALLS = f"{call_text('clock')}\n{call_text('weather', days=2)}"
BROKEN = '<tool_call>\n{"name": oops}\n</tool_call> more'
REPLIES = {
    "thought": ("<think>\nHm, é.\n</think>\n\nIt is  [here].\n", {}, ("Hm, é.", "It is  [here].", [], "stop")),
    "thought begun by the prompt": (
        "Hm.</think>Here.",
        {"chat_template_kwargs": {"enable_thinking": True}},
        ("Hm.", "Here.", [], "stop"),
    ),
    "continued": (
        " is here.",
        {"messages": [*CHAT, {"role": "assistant", "content": "It"}], "continue_final_message": True},
        ("", " is here.", [], "stop"),
    ),
    "calls": (
        f"<think>Hm.</think>Wait.\n{TWO_CALLS}",
        {"tools": [CLOCK, WEATHER]},
        ("Hm.", "Wait.", [("clock", {}), ("weather", {"days": 2})], "tool_calls"),
    ),
    "one call at most": (
        TWO_CALLS,
        {"tools": [CLOCK, WEATHER], "parallel_tool_calls": False},
        ("", "", [("clock", {})], "tool_calls"),
    ),
    "no tools": (TWO_CALLS, {}, ("", TWO_CALLS, [], "stop")),
    "none": (TWO_CALLS, {"tools": [CLOCK], "tool_choice": "none"}, ("", TWO_CALLS, [], "stop")),
    "not JSON": (f"Wait.{BROKEN}", {"tools": [CLOCK]}, ("", f"Wait.{BROKEN}", [], "stop")),
    "no name": ("<tool_call>[1]</tool_call>", {"tools": [CLOCK]}, ("", "<tool_call>[1]</tool_call>", [], "stop")),
    "cut off": (TWO_CALLS, {"tools": [CLOCK], "max_tokens": 13}, ("", TWO_CALLS[:13], [], "length")),
}


@pytest.mark.parametrize(("script", "fields", "expected"), REPLIES.values(), ids=REPLIES)
def test_replies_are_parsed(scripted, script, fields, expected):
    llm, client = scripted
    llm.script = script
    assert both_ways(client, **fields, logit_bias=dict.fromkeys(range(256, 320), -100)) == [expected]


@pytest.mark.parametrize("name", ["thought", "calls", "not JSON", "no name"])
def test_parsing_does_not_depend_on_where_the_text_is_cut(llm, name):
    text, _, (thought, content, calls, _) = REPLIES[name]
    for seed in range(50):
        parser = ReplyParser(llm.tokenizer, template_of(llm), "", [], None)
        cuts = [0, *sorted(random.Random(seed).choices(range(len(text)), k=seed)), len(text)]
        deltas = [parser.feed(text[start:end], None) for start, end in itertools.pairwise(cuts)]
        deltas.append(parser.feed("", "stop"))
        texts = ["".join(delta.get(field, "") for delta in deltas) for field in ("reasoning_content", "content")]
        assert (texts, parser.calls) == ([thought, content], len(calls))


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="needs transformers' template for it")
def test_a_family_whose_calls_are_not_json(tmp_path):
    llm = serving.load(serving.save_model(tmp_path, "qwen3_5_text", tags=[]), Scripted)
    call = "<tool_call>\n<function=weather>\n<parameter=hourly>\ntrue\n</parameter>\n</function>\n</tool_call>"
    llm.script, fields = f"Wait.\n\n{call}\n{call}", {"logit_bias": dict.fromkeys(range(256, 320), -100)}
    with serving.client_of(llm) as client:
        calls = [("weather", {"hourly": True})] * 2
        assert both_ways(client, tools=[WEATHER], **fields) == [("", "Wait.", calls, "tool_calls")]
        assert both_ways(client, tools=[WEATHER], max_tokens=50, **fields) == [("", llm.script[:50], [], "length")]


def test_a_template_of_ones_own(tmp_path):
    call = {"open_pattern": r"@(?P<name>\w+)\n", "close": ";", "repeats": True, "content": "kv-lines"}
    call["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    template = {"start_anchor": "assistant\n", "fields": {"content": {}, "tool_calls": call}}
    llm = serving.load(serving.save_model(tmp_path, "llama"), Scripted)
    llm.script = "@weather\nhourly: true;"
    with serving.client_of(llm, response_template=template) as client:
        assert both_ways(client, tools=[WEATHER]) == [("", "", [("weather", {"hourly": True})], "tool_calls")]
        with pytest.raises(openai.BadRequestError, match="cannot be enforced in this model's own format"):
            chat(client, tools=[STRICT])


@pytest.fixture(params=["control tokens", "no template"])
def any_client(request):
    if request.param == "no template":
        return request.getfixturevalue("plain")[1], {}
    return request.getfixturevalue("client"), NO_THOUGHT


def assert_valid(calls, names):
    assert {name for name, _ in calls} == names
    for name, arguments in calls:
        assert arguments == (Weather(**arguments).model_dump() if name == "weather" else {})


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"clock", "weather"}),
        ({"type": "function", "function": {"name": "weather"}}, {"weather"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}, {"clock"}),
    ],
)
def test_a_random_model_keeps_to_the_tool_choice(any_client, choice, names):
    client, fields = any_client
    choices = both_ways(client, tools=[CLOCK, WEATHER], tool_choice=choice, n=8, seed=1, temperature=2, **fields)
    finished = [(content, calls) for _, content, calls, reason in choices if reason == "tool_calls"]
    assert len(finished) >= 6  # the others went on calling until the context was full
    assert_valid([call for _, calls in finished for call in calls], names)
    assert not any(content for content, _ in finished)
    if names == {"weather"} or fields != NO_THOUGHT:  # a named tool, or a format that is strange to the model
        assert {len(calls) for _, calls in finished} == {1}


def test_a_random_model_keeps_to_the_response_format(any_client):
    client, fields = any_client
    reply = client.chat.completions.parse(model=NAME, messages=CHAT, response_format=Weather, extra_body=fields)
    assert isinstance(reply.choices[0].message.parsed, Weather)
    choices = both_ways(client, response_format=FORMAT, n=16, seed=1, temperature=2, **fields)
    assert "<think>" in {Weather.model_validate_json(content).place.city for _, content, _, _ in choices}
    ((_, content, _, reason),) = both_ways(
        client, response_format={"type": "json_object"}, max_tokens=1, seed=1, **fields
    )
    assert (content, reason) == ("{", "length")


@pytest.mark.parametrize("begun", [{}, {"enable_thinking": True}])
def test_a_constrained_model_may_think_first(client, llm, begun):
    bias = token_bias(llm, **{"<think>": 100, "</think>": 4})
    choices = both_ways(client, response_format=FORMAT, logit_bias=bias, chat_template_kwargs=begun, n=4, seed=1)
    assert any(thought for thought, *_ in choices)
    assert all(Weather.model_validate_json(content) for _, content, _, _ in choices)


def test_special_tokens_are_skipped_unless_they_are_delimiters(client, llm, tmp_path):
    fields = {"max_tokens": 2, "logit_bias": token_bias(llm, **{"<|im_start|>": 100})}
    assert both_ways(client, **fields) == [("", "", [], "length")]
    assert both_ways(client, skip_special_tokens=False, **fields) == [("", "<|im_start|>" * 2, [], "length")]
    tags = [transformers.AddedToken(tag, special=True) for tag in serving.TAGS]
    with serving.client_of(serving.load(serving.save_model(tmp_path, tags=tags))) as client:
        calls = both_ways(client, tools=[CLOCK], tool_choice=CLOCK, **NO_THOUGHT)
    assert calls == [("", "", [("clock", {})], "tool_calls")]


def test_strict_tools_leave_the_choice_to_the_model(client, llm):
    fields = {"tools": [STRICT], "parallel_tool_calls": False, "n": 8, "seed": 1, **NO_THOUGHT}
    choices = both_ways(client, logit_bias=token_bias(llm, **{serving.END: 6, "<tool_call>": -100}), **fields)
    assert {reason for *_, reason in choices} == {"stop"}
    assert any(content for _, content, _, _ in choices)
    choices = both_ways(client, logit_bias=token_bias(llm, **{serving.END: -100, "<tool_call>": 5}), **fields)
    assert {reason for *_, reason in choices} == {"tool_calls"}
    assert_valid([call for _, _, calls, _ in choices for call in calls], {"weather"})
    choices = both_ways(client, response_format=FORMAT, **fields | {"temperature": 2, "n": 16})
    assert {bool(calls) for _, _, calls, _ in choices} == {False, True}
    assert all(calls or Weather.model_validate_json(content) for _, content, calls, _ in choices)


def test_tools_that_the_server_could_not_read_are_refused(plain):
    with pytest.raises(openai.BadRequestError, match="no response template that reads its tool calls"):
        chat(plain[1], tools=[CLOCK])
