"""A tiny chat model with tools and reasoning, and servers for it on the loopback address."""

import contextlib
import json
import time

import openai
import tiny_models
import transformers

from torch_ferrum import LLM
from torch_ferrum.server import create_app, process

NAME = "org/tiny"
END = "<|im_end|>"
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | map(attribute='function.name') | join(',') }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}[{{ call.function.name }} {{ call.function.arguments | tojson }}]{% endfor %}"
    "<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined %}<think>\n{{ '</think>\n' if not enable_thinking }}{% endif %}{% endif %}"
)
CHAT = [{"role": "user", "content": "Où est la gare?"}]


def save_model(folder, family="qwen3", tags=TAGS, chat_template=CHAT_TEMPLATE, **generation_config):
    """transformers has a response template for the family qwen3, and none for llama."""
    tiny_models.save_byte_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"eos_token": END, "extra_special_tokens": ["<|im_start|>"]})
    tokenizer.add_tokens(tags)
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    tiny_models.save(folder, family, vocab_size=len(tokenizer), tie_word_embeddings=False)
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return folder


def load(folder, kind=LLM, **settings):
    return kind(folder, **{"max_batch": 64, "chunk_tokens": 256} | settings)


@contextlib.contextmanager
def client_of(llm, **options):
    """The client checks each response against OpenAI's types."""
    with (
        process.in_background(create_app(llm, NAME, **options)) as url,
        openai.OpenAI(base_url=url, api_key="key", max_retries=0, timeout=60) as client,
    ):
        client._strict_response_validation = True
        yield client


def chat(client, messages=CHAT, **fields):
    """Gives the fields as they are, whether or not the client knows them."""
    return client.chat.completions.create(model=NAME, messages=messages, extra_body=fields)


def streamed_chat(client, messages=CHAT, **fields):
    """The chunks, as the client puts them together."""
    with client.chat.completions.stream(model=NAME, messages=messages, extra_body=fields) as stream:
        list(stream)
        return stream.current_completion_snapshot


def complete(client, prompt="Où est", stream=False, **fields):
    """The client's types lack the nulls that OpenAI sends for a first token and an unfinished text."""
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    return lenient.completions.create(model=NAME, prompt=prompt, stream=stream, extra_body=fields)


def sequences_of(client):
    return client.get(str(client.base_url.join("/health")), cast_to=object)["sequences"]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
