"""gpt-oss's channels in the server."""

import harmony_models
import openai
import pytest
import serving
from harmony_models import FINAL, THOUGHT
from serving import CHAT, chat
from test_chat_endpoint import CLOCK, FORMAT, STRICT, WEATHER, Weather, both_ways

THINKING = "Hm, <b> or <|?"
CALLED = [("weather", {"hourly": True})]
ARGUMENTS = '<|message|>{"hourly": true}'


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    llm = serving.load(harmony_models.save(tmp_path_factory.mktemp("gpt_oss")), harmony_models.Scripted)
    with serving.client_of(llm) as client:
        yield llm, client


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"{THOUGHT}{FINAL}Là.<|return|>", (THINKING, "Là.", [], "stop")),
        (f"{FINAL}Yes<|end|><|return|>", ("", "Yes", [], "stop")),
        ("<|channel|>analysis<|message|>Hm", ("Hm", "", [], "length")),
        (f"{THOUGHT}<|channel|>fin", (THINKING, "", [], "length")),
        (
            f"{THOUGHT}<|channel|>commentary to=functions.weather <|constrain|>json{ARGUMENTS}<|call|>",
            (THINKING, "", CALLED, "tool_calls"),
        ),
        (f" to=functions.weather<|channel|>analysis json{ARGUMENTS}<|call|>", ("", "", CALLED, "tool_calls")),
        (
            f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.weather{ARGUMENTS}<|call|>",
            ("", "Wait.", CALLED, "tool_calls"),
        ),
        (' to=functions.weather<|message|>{"hou', ("", 'to=functions.weather {"hou', [], "length")),
        ("<|channel|>analysis to=python<|message|>1+1<|call|>", ("", "to=python 1+1", [], "stop")),
        ("No header<|return|>", ("", "No header", [], "stop")),
    ],
)
def test_replies_are_split_by_channel(served, script, expected):
    llm, client = served
    llm.script = script
    assert both_ways(client, tools=[WEATHER]) == [expected]


def test_a_continued_message_is_content(served):
    llm, client = served
    llm.script, begun = " is<|return|>", [*CHAT, {"role": "assistant", "content": "It"}]
    assert both_ways(client, messages=begun, continue_final_message=True) == [("", " is", [], "stop")]


@pytest.mark.parametrize(
    ("fields", "calls"),
    [
        ({"response_format": FORMAT}, {0}),
        ({"tools": [CLOCK, WEATHER], "tool_choice": {"type": "function", "function": {"name": "weather"}}}, {1}),
        ({"tools": [STRICT], "response_format": FORMAT}, {0, 1}),
    ],
)
def test_a_grammar_leaves_room_for_reasoning(served, fields, calls):
    llm, client = served
    llm.script, soon_done = "", {llm.tokenizer.convert_tokens_to_ids("<|end|>"): 5}
    choices = both_ways(client, n=12, seed=0, temperature=2, logit_bias=soon_done, max_tokens=400, **fields)
    assert {bool(reasoning) for reasoning, *_ in choices} == {False, True}
    assert {len(called) for _, _, called, _ in choices} == calls
    for _, content, called, reason in choices:
        assert reason == ("tool_calls" if called else "stop")
        assert Weather.model_validate(called[0][1]) if called else Weather.model_validate_json(content)


def test_reasoning_effort(served):
    llm, client = served
    llm.script = f"{FINAL}<|return|>"
    lengths = [chat(client, reasoning_effort=effort).usage.prompt_tokens for effort in ("low", "high")]
    assert lengths[1] == lengths[0] + 1
    with pytest.raises(openai.BadRequestError, match="no reasoning_effort of 'none'"):
        chat(client, reasoning_effort="none")
