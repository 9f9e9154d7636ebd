"""Which files come from the Hub."""

import json
import shutil

import pytest
from tiny_models import LIMITS, edit_config, save, tokens

from torch_ferrum import LLM
from torch_ferrum.cli import main

NAME = "owner/model"


def answer(model, prompt="hi", **options):
    return tokens(LLM(model, "cpu", **options, **LIMITS), [prompt], 5)


@pytest.mark.parametrize("extra", ["preprocessor_config.json", "vocab.json"])
def test_offline_the_files_that_transformers_cached_are_enough(extra, hub, folder, llama):
    shutil.copytree(folder, hub.publish(NAME, folder))
    (folder / extra).write_text("{}")
    hub.is_offline = True
    assert answer(NAME) == answer(llama)


def test_a_single_file_wins_over_a_stale_index(hub, folder, llama):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "gone.safetensors"}}))
    hub.publish(NAME, folder)
    assert answer(NAME) == answer(llama)


def test_a_config_may_name_its_weights(hub, folder, llama, tmp_path):
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    shutil.copy(save(tmp_path / "decoy", initializer_range=0.3) / "model.safetensors", folder)
    edit_config(folder, transformers_weights="other.safetensors")
    hub.publish(NAME, folder)
    assert answer(NAME) == answer(llama)


def test_a_revision_in_shards(hub, llama, tmp_path, capsys):
    hub.publish(NAME, llama)
    hub.publish(NAME, old := save(tmp_path / "old", "qwen3", shard_size="200KB"), "v1")
    assert answer(NAME, [1], revision="v1") == answer(old, [1]) != answer(NAME, [1])
    with pytest.raises(ValueError, match="revision is for models on the Hub"):
        LLM(llama, revision="v1")
    assert main(["generate", "hi", "--model", NAME, "--revision", "v2"]) == 1
    assert "nor available on the Hub" in capsys.readouterr().err


def test_transformers_learns_the_name_by_which_it_corrects_a_tokenizer(hub, llama):
    hub.publish(name := "deepseek-ai/DeepSeek-R1-Distill-Llama-8B", folder := shutil.copytree(llama, hub.cache / "own"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    tokenizer = LLM(name, "cpu", **LIMITS).tokenizer
    assert tokenizer.decode(tokenizer.encode("iron rusts")) == "iron rusts"
    LLM(name, "cpu", **LIMITS).save(saved := hub.cache / "under-another-name")
    assert LLM(saved, "cpu", **LIMITS).encode("iron rusts") == tokenizer.encode("iron rusts")
