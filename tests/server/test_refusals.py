import contextlib
import http.client
import json
import logging
import select
import socket

import openai
import pytest
import serving
from serving import CHAT, chat, complete

from torch_ferrum.server import create_app

TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
JSON = {"Content-Type": "application/json"}


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


def post(client, body, headers=JSON, path="/v1/completions"):
    with contextlib.closing(http.client.HTTPConnection(client.base_url.host, client.base_url.port, 30)) as connection:
        connection.request("POST", path, body, headers)
        response = connection.getresponse()
        return response.status, json.load(response).get("error", {}).get("message")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("ask", "fields", "cause"),
    [
        (complete, {"temprature": 1}, "temprature is not supported"),
        (complete, {"suffix": "x"}, "suffix"),
        (complete, {"best_of": 3}, "best_of is not supported"),
        (complete, {"temperature": "1"}, "temperature"),
        (complete, {"n": 0}, "n: "),
        (complete, {"logprobs": True}, "logprobs"),
        (complete, {"stop": ""}, "stop"),
        (complete, {"top_k": -2}, "top_k"),
        (complete, {"logit_bias": {"9999": 1}}, "outside the vocabulary"),
        (complete, {"logit_bias": {"a": 1}}, "logit_bias"),
        (complete, {"prompt": ["a", ""]}, "prompt 1 is empty"),
        (complete, {"prompt": []}, "prompt"),
        (complete, {"prompt": [1, 2.5]}, "integer token ids"),
        (complete, {"prompt": [-1]}, "outside the vocabulary"),
        (complete, {"prompt": [CHAT]}, "a chat goes to"),
        (complete, {"prompt": ["a"] * 17, "n": 128}, "2176 sequences, but the limit is 2048"),
        (chat, {"store": True}, "store"),
        (chat, {"modalities": ["text", "audio"]}, "modalities"),
        (chat, {"web_search_options": {}}, "web_search_options is not supported"),
        (chat, {"reasoning_effort": "high"}, "no reasoning_effort"),
        (chat, {"top_logprobs": 2}, "needs logprobs"),
        (chat, {"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        (chat, {"messages": []}, "messages"),
        (chat, {"messages": [{"role": "user"}]}, "content"),
        (chat, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "content"),
        (chat, {"messages": [{"role": "user", "content": [IMAGE]}]}, "reads only text"),
        (chat, {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
        (chat, {"tool_choice": "required"}, "no tools"),
        (chat, {"tool_choice": "any"}, "tool_choice"),
        (chat, {"tool_choice": TOOL}, "not among the tools"),
        (chat, {"tools": [TOOL, TOOL]}, "same name"),
        (chat, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools.0"),
        (chat, {"response_format": {"type": "json_schema"}}, "json_schema"),
        (chat, schema_format({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (chat, schema_format({"$ref": "#/$defs/absent"}), "cannot be enforced"),
    ],
)
def test_what_cannot_be_honoured_gets_a_400(client, ask, fields, cause, stream):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        ask(client, stream=stream, **fields)
    assert caught.value.type == "invalid_request_error"
    assert serving.sequences_of(client) == 0


def test_nulls_and_harmless_fields_pass(client):
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "modalities": ["text"], "service_tier": "auto"}
    assert chat(client, max_tokens=1, stop=None, tools=None, audio=None, **harmless).usage.completion_tokens == 1


@pytest.mark.parametrize("fields", [{"prompt": "x" * 641}, {"prompt": "x" * 600, "max_tokens": 42}])
def test_too_long_for_the_context(client, fields):
    with pytest.raises(openai.BadRequestError, match="640") as caught:
        complete(client, **fields)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"prompt": "a",}', "not valid JSON"),
        (b"", "JSON object"),
        (b"[1]", "JSON object"),
        (b'{"prompt": "\xff"}', "body"),
        (b"[" * 100_000, "body"),
        (b'{"prompt": "a", "temperature": NaN}', "finite"),
        (rb'{"prompt": "\ud800"}', "not valid Unicode"),
        (rb'{"prompt": "a", "\ud800": 1}', ""),
    ],
    ids=range(8),
)
def test_bad_bodies(client, body, cause):
    status, message = post(client, body)
    assert (status, cause in message) == (400, True)


def test_a_saved_file_is_a_good_body(client):
    assert post(client, b'\xef\xbb\xbf{\r\n"prompt": "a"\r\n}\r\n') == (200, None)


def test_an_unknown_path(client):
    assert post(client, b"{}", path="/v1/embeddings") == (404, "Not Found")


def test_a_web_page_cannot_use_the_server(client):
    assert post(client, b'{"prompt": "a"}', {"Content-Type": "text/plain"})[0] == 400
    assert post(client, b'{"prompt": "a"}', JSON | {"Host": "pages.invalid"})[0] == 403
    assert post(client, b'{"prompt": "a"}', JSON | {"Host": "localhost:1"})[0] == 200


def test_no_url_is_fetched(client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/file"
        image = {"messages": [{"role": "user", "content": [IMAGE | {"image_url": {"url": url}}]}]}
        for fields in (image, schema_format({"$ref": url})):
            with pytest.raises(openai.BadRequestError):
                chat(client, **fields)
        assert select.select([listener], [], [], 0)[0] == []


def test_the_api_key(llm):
    with serving.client_of(llm, api_key="secret") as client:
        for ask in (client.models.list, lambda: chat(client), lambda: complete(client)):
            with pytest.raises(openai.AuthenticationError):
                ask()
        assert post(client, b"{}")[0] == post(client, b"{}", {"Authorization": "Bearer é"})[0] == 401
        assert serving.sequences_of(client) == 0
        assert complete(client.with_options(api_key="secret")).choices
    with pytest.raises(ValueError, match="api_key must not be empty"):
        create_app(llm, "name", api_key="")


def test_a_large_body_is_refused_before_it_has_come(llm):
    with serving.client_of(llm, max_body_bytes=100) as client:
        assert post(client, None, JSON | {"Content-Length": "101"}) == (413, "the body is over the limit of 100 bytes")
        with pytest.raises(openai.APIStatusError, match="413"):
            complete(client, "a" * 5_000_000)
        assert post(client, iter([b" " * 60] * 2))[0] == 413
        assert post(client, b'{"prompt": "a"}'.ljust(100))[0] == 200


def test_a_failure_hits_one_request_and_logs_no_prompt(tmp_path, caplog):
    llm = serving.load(serving.save_model(tmp_path, "llama"))
    next(llm.model.parameters()).data[llm.encode("Z")] = float("nan")  # its embedding
    fields = {"max_tokens": 200, "ignore_eos": True, "temperature": 0, "logit_bias": {llm.encode("Z")[0]: -100}}
    with serving.client_of(llm) as client, caplog.at_level(logging.INFO, "torch_ferrum"):
        expected, bystander = complete(client, **fields), complete(client, stream=True, **fields)
        with pytest.raises(openai.InternalServerError, match="not finite"):
            complete(client, "private Z")
        with pytest.raises(openai.APIError, match="not finite"):
            list(complete(client, ["fine", "private Z"], stream=True))
        assert "".join(chunk.choices[0].text for chunk in bystander) == expected.choices[0].text
    assert ("FloatingPointError" in caplog.text, "private" in caplog.text) == (True, False)


def test_health_tells_when_the_device_has_failed(client, llm, monkeypatch):
    def fail(**options):
        raise RuntimeError("private")

    with monkeypatch.context() as patch:
        patch.setattr(llm._engine, "step", fail)
        with pytest.raises(openai.InternalServerError, match="the server failed with RuntimeError"):
            complete(client)
        with pytest.raises(openai.InternalServerError, match="503"):
            serving.sequences_of(client)
    assert serving.sequences_of(client) == 0
