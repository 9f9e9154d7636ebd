"""GGUF files: tiny ones from the gguf package's writer, and any that llama.cpp's tools made."""

import json
import math
import os
import struct
from pathlib import Path

import huggingface_hub
import pytest
import tiny_models
import torch
import transformers
from gguf_files import interleaved, write
from quantized_models import assert_runs_like, held_weights, oracle_with
from tiny_models import LIMITS, assert_same_logits, oracle, random_prompts

from benchmarks.peers.transformers import check_greedy, twin
from torch_ferrum import LLM

gguf = pytest.importorskip("gguf")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_FILES = sorted(Path(os.environ["FERRUM_TEST_GGUF"]).glob("*.gguf")) if "FERRUM_TEST_GGUF" in os.environ else []
MIXED = {"attn_v": "Q8_0", "attn_output": "Q4_1", "0.ffn_up": "Q5_1", "1.attn_k": "F16", "token_embd": "Q5_0"}
TEXT = "It's 12345 o'clock:\n\n  naïve café 日本語 🙂<|im_end|>\ttabs   and 3.14"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("family", "kind"), [("llama-biased", "F32"), ("llama", "BF16"), ("qwen2", "F16"), ("qwen3", "F32")]
)
def test_float_files_match_the_checkpoint(family, kind, tmp_path, path, device):
    changes = {"use_sliding_window": False} if family == "qwen2" else {}
    folder = tiny_models.save(tmp_path, family, num_attention_heads=8, **changes)
    model = oracle_with(folder, write(folder, path, kind))
    assert_same_logits(LLM(path, device, "float32", **LIMITS), model, random_prompts(50)[0])


@pytest.mark.parametrize("family", ["llama", "llama-biased", "qwen3"])
def test_a_mixed_file(family, tmp_path, path, load):
    folder = tiny_models.save(tmp_path, family, vocab_size=323)
    model = oracle_with(folder, write(folder, path, "Q4_0", MIXED))
    assert_runs_like(load(path), model)


@pytest.mark.parametrize("kind", ["linear", "yarn", "llama3"])
def test_rope_scaling(kind, tmp_path, path):
    rope = {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0}
    rope |= {} if kind == "linear" else {"original_max_position_embeddings": 160}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
    model = oracle(folder := tiny_models.save(tmp_path, rope_parameters=rope))
    if kind == "llama3":
        plain = 1 / 500.0 ** (torch.arange(16) / 16)
        write(folder, path, tensors={"rope_freqs.weight": plain / model.model.rotary_emb.inv_freq})
    else:
        scaling = {"type": kind, "factor": 4.0, "original_context_length": 160}
        write(folder, path, fields={f"llama.rope.scaling.{name}": value for name, value in scaling.items()})
    assert_same_logits(LLM(path, "cpu"), model, random_prompts(300)[0])


@pytest.mark.parametrize(("name", "gain"), [("yarn_attn_factor", 1), ("attn_factor", 0.5)])
def test_yarn_amplitudes_count_as_in_llama_cpp(name, gain, tmp_path, path):
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 160}
    rope["attention_factor"] = gain * (1 + 0.1 * math.log(4))
    model = oracle(folder := tiny_models.save(tmp_path, rope_parameters=rope))
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 160, name: 0.5}
    write(folder, path, fields={f"llama.rope.scaling.{name}": value for name, value in scaling.items()})
    assert_same_logits(LLM(path, "cpu", **LIMITS), model, random_prompts(30)[0])


def test_split_files_on_disk_and_on_the_hub(llama, path, monkeypatch):
    model = oracle_with(llama, write(llama, path, "Q8_0", split_max_tensors=12))
    first, second, last = sorted(path.parent.glob("*.gguf"))
    assert_runs_like(LLM(second, "cpu", "float32", **LIMITS), model)
    files = {("owner/name", f"q8/{file.name}"): file for file in (first, second, last)}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *place, revision: files[place])
    assert_runs_like(LLM(f"owner/name/q8/{first.name}", "cpu", "float32", **LIMITS), model)
    last.unlink()
    with pytest.raises(FileNotFoundError, match=last.name):
        LLM(first, "cpu")
    with pytest.raises(ValueError, match="is one of 3 files"):
        LLM(first.rename(path), "cpu")


def test_quantizing_a_float_file(llama, path):
    write(llama, path)
    from_file, from_folder = (held_weights(LLM(source, "cpu", quantize="int4", **LIMITS)) for source in (path, llama))
    torch.testing.assert_close(from_file, from_folder, rtol=0, atol=0)


def tokenizer_fields(**fields):
    return {f"tokenizer.ggml.{name}": value for name, value in fields.items()}


@pytest.mark.hub
def test_a_byte_level_tokenizer_and_its_chat_template(llama, path):
    theirs = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    tokens = theirs.convert_ids_to_tokens(range(len(theirs)))
    merges = [" ".join(pair) for pair in json.loads(theirs.backend_tokenizer.to_str())["model"]["merges"]]
    roles = [3 if id in theirs.added_tokens_decoder else 1 for id in range(len(tokens))]
    fields = tokenizer_fields(
        model="gpt2", pre="smollm", tokens=tokens, merges=merges, token_type=roles, eos_token_id=2
    )
    write(llama, path, fields=fields | {"tokenizer.chat_template": theirs.chat_template})
    llm, chat = LLM(path, "cpu", **LIMITS), [{"role": "user", "content": TEXT}]
    assert llm.tokenizer.encode(TEXT) == theirs.encode(TEXT)
    assert llm.tokenizer.decode(theirs.encode(TEXT), skip_special_tokens=True) == TEXT.replace("<|im_end|>", "")
    assert llm.tokenizer.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    assert llm._eos_tokens == set(theirs.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"]))


def test_a_sentencepiece_tokenizer(llama, path):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    scores, roles = [0.0] * 259 + list(pieces.values()), [2, 3, 3] + [6] * 256 + [1] * len(pieces)
    write(
        llama,
        path,
        fields=tokenizer_fields(model="llama", tokens=tokens, scores=scores, token_type=roles, bos_token_id=1),
    )
    tokenizer = LLM(path, "cpu", **LIMITS).tokenizer
    ids = tokenizer.encode("abc abé</s>")
    assert [tokens[id] for id in ids] == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>", "</s>"]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "abc abé"


@pytest.mark.parametrize(("role", "stops"), [(3, True), (1, False)])
def test_an_end_token_that_the_file_does_not_name_stops_unless_it_is_text(role, stops, llama, path):
    usual = tiny_models.tokens(LLM(llama, "cpu", **LIMITS), [[1]], 4)[0]
    tokens, roles = [f"t{id}" for id in range(320)], [1] * 320
    tokens[usual[1]], roles[usual[1]] = "</s>", role
    write(llama, path, fields=tokenizer_fields(model="gpt2", tokens=tokens, token_type=roles, eos_token_id=0))
    assert tiny_models.tokens(LLM(path, "cpu", **LIMITS), [[1]], 4) == [usual[:2] if stops else usual]


@pytest.mark.parametrize(
    ("pre", "words", "starts"),
    [
        ("smaug-bpe", ["IronOre", " ", "123", "4", " +", "b"], False),
        ("pixtral", ["Iron", "Ore", " ", "1", "2", "3", "4", " +", "b"], True),
        (None, ["IronOre", " ", "123", "4", " ", "+", "b"], False),
    ],
)
def test_pre_tokenizers(pre, words, starts, llama, path):
    fields = tokenizer_fields(model="gpt2", pre=pre, tokens=["<s>", "a", "aa"], merges=["a a"], bos_token_id=0)
    write(llama, path, fields=fields)
    tokenizer, text = LLM(path, "cpu", **LIMITS).tokenizer, "IronOre 1234 +b"
    assert [text[slice(*span)] for _, span in tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)] == words
    assert tokenizer.encode("aa") == [0] * starts + [2]


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({}, FileNotFoundError, "has no tokenizer"),
        ({"model": "bert"}, ValueError, "tokenizer.ggml.model must be gpt2 or llama"),
        ({"model": "gpt2", "tokens": ["a"], "pre": "new"}, ValueError, "tokenizer.ggml.pre must be one of .* 'new'"),
    ],
)
def test_without_a_usable_tokenizer_ids_still_work(fields, error, message, llama, path):
    write(llama, path, fields=tokenizer_fields(**fields))
    llm = LLM(path, "cpu", **LIMITS)
    assert len(llm.generate([[1, 2]], 3)[0].token_ids) == 3
    with pytest.raises(error, match=message):
        llm.generate(["text"], 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fields": {"llama.block_count": None}}, "has no field llama.block_count"),
        ({"fields": {"llama.block_count": 2**30}}, "llama.block_count must fit the 30 tensors"),
        ({"fields": {"llama.block_count": "3"}}, "llama.block_count must be of type int"),
        ({"fields": {"llama.attention.head_count": 0}}, "llama.attention.head_count must be positive"),
        ({"fields": {"llama.attention.key_length": 2**30}}, "blk.0.attn_q.weight must have 4 heads of"),
        ({"fields": {"llama.feed_forward_length": 2**30}}, "gate_proj.weight must have shape"),
        ({"fields": {"llama.expert_count": 8}}, "no field llama.expert_used_count"),
        ({"fields": {"llama.expert_count": 8, "llama.expert_shared_count": 1}}, "llama.expert_shared_count must be 0"),
        ({"fields": {"llama.rope.dimension_count": 16}}, "llama.rope.dimension_count must be 32"),
        ({"fields": {"llama.rope.scaling.type": "longrope"}}, "llama.rope.scaling.type must be none, linear or yarn"),
        ({"fields": {"general.alignment": 24}}, "general.alignment must be a power of two"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "no weight model.layers.1.mlp.up_proj.weight"),
        ({"tensors": {"output.weight": torch.zeros(320, 64).int()}}, "output.weight has the unsupported type I32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_contents(changes, message, llama, path):
    write(llama, path, **changes)
    with pytest.raises(ValueError, match=message):
        LLM(path, "cpu")


UP = b"blk.0.ffn_up.weight"


@pytest.mark.parametrize(
    ("anchor", "skip", "new", "message"),
    [
        (b"", 0, b"GGML", "is not a GGUF file"),
        (b"", 4, struct.pack(">I", 3), "version must be 2 or 3"),
        (b"", 8, struct.pack("<Q", 2**60), f"tensor count of {2**60}"),
        (b"", 16, struct.pack("<Q", 2**40), f"field count of {2**40}"),
        (b"", 24, struct.pack("<Q", 2**63), "the name of field 0 has a string length"),
        (b"general.architecture", 12, b"gemma", "unsupported architecture 'gemma'"),
        (b"llama.block_count", 0, struct.pack("<I", 77), "llama.block_count has the unsupported value type 77"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 2**23), "field tokenizer.ggml.tokens has a length"),
        (UP, 0, struct.pack("<I", 2**31), "ffn_up.weight must have 1 to 4 dimensions"),
        (UP, 4, struct.pack("<Q", 50), "ffn_up.weight of type Q4_0 must be a matrix of 32-column blocks"),
        (UP, 12, struct.pack("<Q", 2**62), "truncated: tensor blk.0.ffn_up.weight"),
        (UP, 20, struct.pack("<I", 999), "ffn_up.weight has the unsupported type 999"),
        (UP, 20, struct.pack("<I", 34), "ffn_up.weight has the unsupported type TQ1_0"),
        (UP, 24, struct.pack("<Q", 2**63), "truncated: tensor blk.0.ffn_up.weight"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_header(anchor, skip, new, message, llama, path):
    write(llama, path, "Q4_0", fields=tokenizer_fields(tokens=["a", "b"]))
    data = path.read_bytes()
    at = data.index(anchor) + len(anchor) + skip
    path.write_bytes(data[:at] + new + data[at + len(new) :])
    with pytest.raises(ValueError, match=message):
        LLM(path, "cpu")


def test_a_truncated_or_missing_file(llama, path):
    write(llama, path, "Q4_0")
    data = path.read_bytes()
    for size in (*range(0, 3000, 7), len(data) - 40):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"not a GGUF file|ends inside|more than the file|truncated: tensor"):
            LLM(path, "cpu")
    with pytest.raises(FileNotFoundError, match=r"there is no file .*other\.gguf"):
        LLM(path.with_name("other.gguf"))


@pytest.mark.parametrize("file", REAL_FILES, ids=lambda file: file.name)
def test_a_file_from_llama_cpp(file, device):
    """FERRUM_TEST_GGUF names a folder of SmolLM2-Instruct files; see docs/quantization.md."""
    llm = LLM(file, device, **LIMITS)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, llm.config.num_hidden_layers)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for name, weight in held_weights(llm).items():
        tensor = stored.get(names.get_name(name, (".weight",)), stored["token_embd.weight"])
        weight = interleaved(weight, llm.config.head_dim) if "q_proj" in name or "k_proj" in name else weight
        assert torch.equal(weight, torch.tensor(gguf.quants.dequantize(tensor.data, tensor.tensor_type))), name
    theirs = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    assert llm.tokenizer.encode(TEXT) == theirs.encode(TEXT)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    (result,) = llm.generate([chat], 24)
    check_greedy(twin(llm, torch.float32), [prompt], [result.token_ids], len(result.token_ids))


def test_the_sampling_settings_of_a_file_are_its_generation_config(llama, tmp_path):
    fields = {"general.sampling.temp": 0.5, "general.sampling.top_k": 20, "tokenizer.ggml.suppress_tokens": [3, 4]}
    write(llama, path := tmp_path / "model.gguf", fields=fields)
    assert LLM(path, "cpu").generation_config == {"temperature": 0.5, "top_k": 20, "suppress_tokens": [3, 4]}
