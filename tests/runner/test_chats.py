"""Chats in the forms that clients send, and the tokenizer that transformers would pick."""

import json
import shutil
from importlib import resources

import pytest
import transformers
from tiny_models import LIMITS, edit_config, save, save_byte_tokenizer

from torch_ferrum import LLM
from torch_ferrum.runner.text import encode

QUESTION = {"role": "user", "content": "hi there"}
CALLS = [{"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": {"at": "sky"}}}]
TURNS = "{% for m in messages %}<{{ m.role }}>BODY{% endfor %}"
NAMES = "{% for call in m.tool_calls %}{{ call.function.name }}(){% endfor %}"


def rendered(llama, body, *messages):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama, chat_template=TURNS.replace("BODY", body))
    return tokenizer.decode(encode("the chat", messages, lambda: tokenizer))


@pytest.mark.parametrize("body", ["{{ m.content }}", "{{ '' + m.content }}"])
def test_text_parts_read_as_their_text(body, llama):
    parts = [{"type": "text", "text": "hi "}, {"type": "text", "text": "there"}]
    assert rendered(llama, body, {"role": "user", "content": parts}) == "<user>hi there"


@pytest.mark.parametrize("content", [{}, {"content": None}])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{{ m.content }}" + NAMES, "look()"),
        ("{{ '' + m.content }}" + NAMES, "look()"),
        ("{{ m.content }}", ""),
    ],
    ids=["prints", "adds", "knows no tools"],
)
def test_a_turn_with_only_tool_calls(body, expected, content, llama):
    turn = {"role": "assistant", "tool_calls": CALLS, **content}
    assert rendered(llama, body, QUESTION, turn) == f"<user>hi there<assistant>{expected}"


def test_empty_fields_are_absent_and_a_tool_may_answer_in_json(llama):
    body = "{{ 'calls' if 'tool_calls' in m else m.content | tojson }}"
    chat = ({"role": "assistant", "content": "a", "tool_calls": None}, {"role": "tool", "content": [{"type": "rain"}]})
    assert rendered(llama, body, *chat) == '<assistant>"a"<tool>[{"type": "rain"}]'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([{"type": "text", "text": "a"}, {"type": "image_url"}], "part of type 'image_url'"),
        ([{"type": "text"}], "must be a string or a list"),
        (["hi"], "must be a string or a list"),
        ("\udc80", "not valid Unicode"),
        (7, "must be a string or a list"),
        (None, "must have a role and content"),
    ],
)
def test_content_that_is_not_text_is_named(content, message, llama):
    with pytest.raises(ValueError, match=message):
        rendered(llama, "{{ m.content }}", {"role": "user", "content": content})


def test_a_model_that_sees_images_gets_the_tokenizer_of_the_whole(tmp_path):
    save_byte_tokenizer(save(tmp_path, "qwen3_5_text"))
    text = json.loads((tmp_path / "config.json").read_text())
    edit_config(tmp_path, text, model_type="qwen3_5", text_config=text)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    ours, theirs = LLM(tmp_path, "cpu", **LIMITS).tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert type(ours) is type(theirs)
    assert ours.backend_tokenizer.to_str() == theirs.backend_tokenizer.to_str()
    LLM(tmp_path, "cpu", **LIMITS).save(tmp_path / "text")
    saved = LLM(tmp_path / "text", "cpu", **LIMITS).tokenizer
    assert saved.backend_tokenizer.to_str() == theirs.backend_tokenizer.to_str()


def test_mistral_common_formats_its_own_chats(tmp_path):
    data = resources.files(pytest.importorskip("mistral_common")) / "data"
    shutil.copy(data / "tekken_240911.json", save(tmp_path, "mistral", vocab_size=2**17) / "tekken.json")
    llm, theirs = LLM(tmp_path, "cpu", **LIMITS), transformers.AutoTokenizer.from_pretrained(tmp_path)
    result = {"role": "tool", "content": "blue", "tool_call_id": "abcdefghi"}
    for chat in ([QUESTION], [QUESTION, {"role": "assistant", "tool_calls": CALLS}, result]):
        assert llm.encode(chat) == theirs.apply_chat_template(chat, return_dict=False)
    assert llm.encode("hi") == theirs.encode("hi")
    llm.save(tmp_path / "saved")
    assert LLM(tmp_path / "saved", "cpu", **LIMITS).encode([QUESTION]) == llm.encode([QUESTION])
    assert "".join(llm.stream([QUESTION], 4, stop="never")) == llm.generate([[QUESTION]], 4)[0].text
