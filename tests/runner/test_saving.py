"""`llm.save` and `ferrum quantize`. transformers reads the files back through compressed-tensors' own code."""

import json
import warnings

import pytest
import safetensors.torch
import torch
from quantized_models import held_weights, oracle_with
from tiny_models import FAMILIES, LIMITS, assert_same_logits, config_of, edit_weights, oracle, oracle_logits, save

from torch_ferrum import LLM, nn
from torch_ferrum.cli import main
from torch_ferrum.runner.loader import saving

IDS = list(range(5, 25))


def reloaded(llm, folder, **settings):
    llm.save(folder)
    with warnings.catch_warnings(action="error", category=UserWarning):
        return LLM(folder, llm.device, **LIMITS | settings)


def assert_same_state(first, second):
    torch.testing.assert_close(first._model.state_dict(), second._model.state_dict(), rtol=1e-6, atol=1e-7)


@pytest.mark.filterwarnings("ignore:the model is saved without a tokenizer")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_comes_back(family, tmp_path):
    source = save(tmp_path / "source", family)
    llm = LLM(source, "cpu", **LIMITS)
    assert_same_state(reloaded(llm, tmp_path / "floats"), llm)
    assert_same_logits(llm, oracle(tmp_path / "floats"), IDS)
    llm = LLM(source, "cpu", quantize="int5", **LIMITS)
    assert_same_state(reloaded(llm, tmp_path / "packed"), llm)


@pytest.mark.filterwarnings("ignore:the model is saved without a tokenizer")
@pytest.mark.parametrize(
    ("family", "scheme"),
    [("llama-biased", "int4"), ("qwen3_5_moe_text", "int5"), ("qwen2", "int6"), ("qwen3", "int8"), ("llama", "fp8")],
)
def test_the_formats_makers_read_the_same_weights(family, scheme, tmp_path):
    pytest.importorskip("compressed_tensors", "0.21")
    llm = LLM(save(tmp_path / "source", family), "cpu", quantize=scheme, **LIMITS)
    assert torch.equal(reloaded(llm, tmp_path / "saved").logits(IDS), llm.logits(IDS))
    # transformers unpacks experts in the scales' dtype.
    weights = {name: each.half().float() if ".experts." in name else each for name, each in held_weights(llm).items()}
    exact = oracle_with(tmp_path / "source", weights)
    theirs = torch.nn.Module.float(oracle(tmp_path / "saved"))
    torch.testing.assert_close(oracle_logits(theirs, IDS), oracle_logits(exact, IDS), atol=1e-4, rtol=1e-4)


def test_the_command_keeps_the_tokenizer_and_the_end_tokens(folder, tmp_path, capsys):
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9], "temperature": 0.3}')
    command = ["quantize", str(out := tmp_path / "new" / "packed"), "--model", str(folder), "--dtype=bfloat16"]
    assert main(command) == 0
    llm, saved = LLM(folder, None, "bfloat16", "int4", **LIMITS), LLM(out, **LIMITS)
    chat = [{"role": "user", "content": "héllo"}]
    assert saved.generate([chat], 20)[0].text == llm.generate([chat], 20)[0].text
    assert (saved.dtype, saved.generation_config, saved._eos_tokens) == (llm.dtype, llm.generation_config, {7, 9})
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    assert main([*command, "--model", "not/asked-for"]) == 1
    assert "a checkpoint is never written over" in capsys.readouterr().err


def test_new_weights_are_saved_in_shards(load, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_SHARD_BYTES", 20_000)
    llm = load(llama, quantize="int6")
    llm.update_weights({"model.layers.1.mlp.up_proj.weight": torch.randn(96, 64)})
    assert_same_state(reloaded(llm, tmp_path), llm)
    assert len(list(tmp_path.glob("*.safetensors"))) > 5
    assert not llm._engine.is_model_shared


@pytest.mark.filterwarnings("ignore:the model is saved without a tokenizer")
@pytest.mark.parametrize("starts", [(0, 0), (0, 32), (32, 0), (0, 64)], ids=str)
def test_weights_may_be_views_of_one_tensor(starts, llama, tmp_path):
    llm, rows = LLM(llama, "cpu", **LIMITS), torch.randn(128, 128)
    for layer, start in zip(llm.model.layers, starts, strict=False):
        layer.self_attn.o_proj.weight = torch.nn.Parameter(rows[start : start + 64], requires_grad=False)
    assert_same_state(reloaded(llm, tmp_path), llm)


def test_only_weights_that_overlap_are_copied():
    rows = torch.randn(6, 4)
    views = {"first": rows[:2], "last": rows[4:], "between": rows[2:4], "across": rows[1:3]}
    (shard,) = saving._shards(views.items())
    assert [name for name, view in views.items() if not shard[name].is_set_to(view)] == ["across"]


def test_a_random_model_and_its_layer_for_drafting(tmp_path):
    llm = LLM.from_config(config_of("qwen3_5_text", mtp_num_hidden_layers=1), "cpu", speculate=True, **LIMITS)
    with pytest.warns(UserWarning, match="saved without a tokenizer"):
        again = reloaded(llm, tmp_path, speculate=True)
    torch.testing.assert_close(again._engine._draft.state_dict(), llm._engine._draft.state_dict())


def test_nothing_is_written_over(folder, tmp_path, monkeypatch):
    llm, before = LLM(folder, "cpu", **LIMITS), {file: file.read_bytes() for file in folder.iterdir()}
    (tmp_path / "link").symlink_to(folder)
    for target in (folder, folder / "config.json", tmp_path / "link", tmp_path):
        with pytest.raises(FileExistsError, match="never written over"):
            llm.save(target)
    write = saving._write_weights
    monkeypatch.setattr(saving, "_write_weights", lambda *args: (write(*args), folder.rename(tmp_path / "late")))
    with pytest.raises(FileExistsError):
        llm.save(tmp_path / "late")
    assert {folder / file.name: file.read_bytes() for file in (tmp_path / "late").iterdir()} == before


@pytest.mark.parametrize("error", [KeyboardInterrupt(), safetensors.SafetensorError("No space left on device")])
def test_a_failed_save_leaves_nothing(error, llama, tmp_path, monkeypatch):
    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        assert not (tmp_path / "new").exists()
        raise error

    monkeypatch.setattr(safetensors.torch, "save_file", fail)
    with pytest.raises((KeyboardInterrupt, OSError)):
        LLM(llama, "cpu", **LIMITS).save(tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_saved(llama, tmp_path):
    llm = LLM(llama, "cpu", **LIMITS)
    with pytest.raises(ValueError, match="not as GGUF"):
        llm.save(tmp_path / "model.gguf")
    llm.model.layers[0].mlp.down_proj = nn.QuantizedLinear(96, 64, "uint4-g32-f16")
    with pytest.raises(ValueError, match=r"down_proj\.weight is packed as uint4-g32-f16, which cannot be saved"):
        llm.save(tmp_path / "new")
    llm.model.norm = torch.nn.Sequential(llm.model.norm)
    with pytest.raises(ValueError, match=r"gained or lost model\.norm\.0\.weight"):
        llm.save(tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_codes_that_do_not_fit_the_config_are_refused(llama, tmp_path):
    LLM(llama, "cpu", quantize="int5", **LIMITS).save(tmp_path)
    edit_weights(tmp_path, {"model.embed_tokens.weight": torch.full((320, 64), 16, dtype=torch.int8)})
    with pytest.raises(ValueError, match="beyond the 5 bits"):
        LLM(tmp_path, "cpu", **LIMITS)
    config = json.loads((tmp_path / "config.json").read_text())
    for group in config["quantization_config"]["config_groups"].values():
        group["weights"]["num_bits"] = 3
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="5 or 6 with no gaps"):
        LLM(tmp_path, "cpu", **LIMITS)
