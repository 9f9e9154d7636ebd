"""gpt-oss in each form that it is published in, and its channels."""

import io
import json
import random
import sys

import gguf_files
import harmony_models
import pytest
import torch
from harmony_models import FINAL, MARKS, THOUGHT
from quantized_models import assert_close_to
from safetensors.torch import load_file
from tiny_models import (
    FAMILIES,
    LIMITS,
    assert_greedy,
    assert_same_logits,
    count_calls,
    edit_config,
    edit_weights,
    every_expert,
    oracle,
    random_prompts,
    save,
    tokens,
)
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from torch_ferrum import LLM, ops
from torch_ferrum.cli import main
from torch_ferrum.runner import harmony
from torch_ferrum.runner.engine import cascade
from torch_ferrum.runner.loader import parameters

(PROMPT,) = random_prompts(50)
GATE_UP = "model.layers.1.mlp.experts.gate_up_proj"


def to_mxfp4(folder):
    """Gives the experts random blocks, and returns the model that transformers makes of those."""
    model, changes = oracle(folder), {}
    for name, stack in model.state_dict().items():
        if name.endswith("_proj"):
            shape = (len(stack), stack.shape[2], stack.shape[1] // 32)
            blocks, scales = torch.randint(256, (*shape, 16)).byte(), torch.randint(121, 124, shape).byte()
            stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    edit_weights(folder, changes)
    edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return model


def test_the_gate_and_the_up_projection_are_clamped(tmp_path):
    edit_weights(tmp_path, {GATE_UP: 6 * load_file(save(tmp_path, "gpt_oss") / "model.safetensors")[GATE_UP]})
    assert_same_logits(LLM(tmp_path, "cpu", **LIMITS), oracle(tmp_path), PROMPT)
    edit_config(tmp_path, swiglu_limit=2.5)
    (model := oracle(tmp_path)).apply(lambda module: hasattr(module, "limit") and setattr(module, "limit", 2.5))
    assert_same_logits(LLM(tmp_path, "cpu", **LIMITS), model, PROMPT)


def test_a_shared_prefix_counts_each_sink_once(tmp_path, monkeypatch):
    monkeypatch.setattr(cascade, "WORTHWHILE_BYTES", 1)
    merges = count_calls(monkeypatch, ops, "merge_attention")
    llm, model = LLM(save(tmp_path, "gpt_oss"), "cpu", **LIMITS), oracle(tmp_path)
    prefix, *ends = random_prompts(35, 3, 4, 5)
    prompts = [prefix + end for end in ends]
    for prompt, new_tokens in zip(prompts, tokens(llm, prompts, 12), strict=True):
        assert_greedy(model, prompt, new_tokens)
    assert merges


@pytest.mark.filterwarnings("error")
def test_mxfp4_stays_packed(tmp_path, load):
    model = to_mxfp4(save(tmp_path, "gpt_oss", **every_expert("gpt_oss")))
    llm = load(tmp_path)
    experts = llm._model.layers[1].mlp.experts
    assert (experts.gate_up_proj.layout, experts.down_proj.layout) == ("mxfp4-g64-s32", "mxfp4-g32-s32")
    held = dict(parameters.float_weights(llm._model))["model.layers.1.mlp.experts.4.up_proj.weight"]
    assert torch.equal(held.cpu(), model.get_parameter(GATE_UP)[4, :, 1::2].T)
    assert_close_to(llm, model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scales": None}, "no scales for .*gate_up_proj_blocks"),
        ({"scales": torch.zeros(6, 192, 3).byte()}, "a scale for each block"),
        ({"scales": torch.full((6, 192, 2), 255).byte()}, "holds a scale that is negative or NaN"),
        ({"blocks": torch.zeros(6, 192, 2, 16)}, "must hold bytes"),
        ({"bias": torch.zeros(6, 191)}, r"must have shape \[experts, outputs\]"),
        ({"bias": torch.zeros(5, 192)}, "no weight model.layers.1.mlp.experts.5.gate_proj.bias"),
    ],
)
def test_bad_stacks(changes, message, tmp_path):
    to_mxfp4(save(tmp_path, "gpt_oss"))
    edit_weights(tmp_path, {f"{GATE_UP}_{suffix}": tensor for suffix, tensor in changes.items()})
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path, "cpu", **LIMITS)


class Converter(gguf_files.Converter):
    def __init__(self, config):
        self.config, self.architecture = config, "gpt-oss"

    def fields(self):
        rope, config = self.config.rope_parameters, self.config
        return super().fields() | {
            "attention.sliding_window": config.sliding_window,
            "expert_feed_forward_length": config.intermediate_size,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        }

    def tensors(self, weights):
        for name, weight in weights.items():
            path, _, projections = name.rpartition(".")
            if not path.endswith(".experts"):
                yield self.name(name.replace("sinks", "sinks.weight")), weight
                continue
            parts, field = projections.partition("_proj")[0].split("_"), "bias" if weight.dim() == 2 else "weight"
            for at, part in enumerate(parts):
                rows = weight[..., at :: len(parts)]
                yield self.name(f"{path}.{part}_proj.{field}"), rows if field == "bias" else rows.mT


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("truncate", [None, True])
def test_a_float_gguf_file(truncate, tmp_path):
    rope, fields = FAMILIES["gpt_oss"]["rope_parameters"], {"gpt-oss.rope.scaling.yarn_truncate": truncate}
    save(tmp_path, "gpt_oss", rope_parameters=rope | {"truncate": bool(truncate)})
    gguf_files.write(tmp_path, tmp_path / "model.gguf", fields=fields, converter=Converter)
    assert_same_logits(LLM(tmp_path / "model.gguf", "cpu", **LIMITS), oracle(tmp_path), PROMPT)


def test_a_gguf_file_as_published(tmp_path, device):
    folder, vocabulary = save(tmp_path, "gpt_oss", **every_expert("gpt_oss")), ["<|endoftext|>", *MARKS, "a", "aa"]
    fields = {"model": "gpt2", "pre": "gpt-4o", "tokens": vocabulary, "merges": ["a a"], "token_type": [3] * 8}
    fields = {f"tokenizer.ggml.{name}": value for name, value in (fields | {"bos_token_id": 0}).items()}
    kinds = {"_exps.bias": "F32", "ffn_gate_inp": "F32", "_exps": "MXFP4"}
    held = gguf_files.write(folder, tmp_path / "model.gguf", "Q8_0", kinds, fields, converter=Converter)
    (model := oracle(folder)).load_state_dict(held)
    assert_close_to(LLM(tmp_path / "model.gguf", device, "float32", **LIMITS), model)

    llm, text = LLM(tmp_path / "model.gguf", "cpu", **LIMITS), "IronOre's 1234 +/b"
    assert llm.dtype == torch.bfloat16
    assert {vocabulary[id] for id in llm._eos_tokens} == {"<|endoftext|>", "<|call|>", "<|return|>"}
    assert llm.tokenizer.encode("aa<|end|>") == [9, 5]
    words = [text[slice(*span)] for _, span in llm.tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)]
    assert words == ["Iron", "Ore's", " ", "123", "4", " +/", "b"]


def test_a_reply_reads_the_same_however_it_is_cut():
    call, draw = ' to=functions.f<|message|>{"a": "<|end|>"}<|call|><|start|>assistant', random.Random(0)
    reply = f"{THOUGHT}<|channel|>commentary<|message|>So<|end|><|start|>assistant{call}{THOUGHT}{FINAL}<|end|> ends<|"
    for cuts in (0, 3, 30, len(reply)):
        reader, ends = harmony.Reader(), sorted(draw.sample(range(len(reply)), cuts))
        pieces = [piece for cut in map(slice, [0, *ends], [*ends, None]) for piece in reader.feed(reply[cut])]
        texts = {}
        for text, *kind in pieces + reader.close():
            texts[tuple(kind)] = texts.get(tuple(kind), "") + text
        assert texts == {
            (True, None): "Hm, <b> or <|?\n\nHm, <b> or <|?",
            (False, None): "So\n\n<|end|> ends<|",
            (False, "functions.f"): '{"a": "<|end|>"}',
        }


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return harmony_models.Scripted(harmony_models.save(tmp_path_factory.mktemp("gpt_oss")), "cpu", **LIMITS)


def test_the_template_gets_every_instruction_call_and_result(scripted):
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": {}}} for name in "fg"]
    chat = [
        {"role": "system", "content": "A"},
        {"role": "user", "content": "B"},
        {"role": "assistant", "reasoning_content": "C", "content": "D", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"),
        {"role": "developer", "content": "E"},
    ]
    ids = scripted.encode(chat, tools=[{"type": "function", "function": {"name": "f"}}])
    assert scripted.tokenizer.decode(ids, skip_special_tokens=True) == (
        "//fdeveloperA\n\nEuserBassistantanalysisC\n\nDassistant to=ftoolFassistant to=gtoolGassistant"
    )


def test_a_constrained_chat_begins_on_the_final_channel(scripted):
    chat, decode = [{"role": "user", "content": "A"}], scripted.tokenizer.decode
    assert decode(scripted.encode(chat, regex="a")) == decode(scripted.encode(chat)) + FINAL
    begun = {"prompt": [*chat, {"role": "assistant", "content": "B"}], "continue_final_message": True}
    assert scripted.encode(**begun, regex="a") == scripted.encode(**begun)


def test_the_commands_keep_reasoning_apart(scripted, capsys, monkeypatch, tmp_path):
    scripted.script, asked, stream = f"{THOUGHT}{FINAL}Yes.<|call|>", [], scripted.stream
    monkeypatch.setattr("torch_ferrum.runner.LLM", lambda *args, **options: scripted)
    monkeypatch.setattr(scripted, "stream", lambda chat, **options: asked.append(chat) or stream(chat, **options))
    for more, out in (([], "Yes.\n"), (["--keep-special-tokens"], f"{THOUGHT}{FINAL}Yes.\n")):
        monkeypatch.setattr(sys, "stdin", io.StringIO("hi\nmore\n"))
        assert main(["chat", *more]) == 0
        assert capsys.readouterr() == (2 * out, "" if more else 2 * "Hm, <b> or <|?\n\n")
        assert asked[-1][1] == {"role": "assistant", "content": "Yes."}
    assert main(["generate", "hi"]) == 0
    assert capsys.readouterr().out == "Yes.\n"
    (tmp_path / "prompts.txt").write_text("hi")
    assert main(["generate", "--prompts", str(tmp_path / "prompts.txt")]) == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["text"], record["reasoning"]) == ("Yes.", "Hm, <b> or <|?")
