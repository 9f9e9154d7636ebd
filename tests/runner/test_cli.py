"""`ferrum generate`, `ferrum chat` and `ferrum info`."""

import io
import json
import re
import subprocess
import sys

import pytest
import torch
from tiny_models import edit_config

from torch_ferrum import LLM
from torch_ferrum.cli import main, terminal
from torch_ferrum.cli.prompts import read_prompts


@pytest.fixture
def generate(llama, capsys):
    def run(*arguments):
        status = main(["generate", "--model", str(llama), "--device", "cpu", "--max-new-tokens", "9", *arguments])
        return status, *capsys.readouterr()

    return run


def test_generate_answers_a_chat_and_reports_its_speed(generate, llama):
    status, out, err = generate("hi", "--temperature", "0.8", "--top-k", "20", "--seed", "4")
    (expected,) = LLM(llama, "cpu").generate(
        [[{"role": "user", "content": "hi"}]], 9, temperature=0.8, top_k=20, seed=4
    )
    assert (status, out) == (0, expected.text + "\n")
    assert re.search(r"13 prompt tokens in .* 9 new tokens at [\d.]+ tokens/s", err)


def test_a_raw_prompt_from_a_windows_file(generate, llama, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffa\r\nb", newline=""))
    assert generate("-", "--raw")[:2] == (0, LLM(llama, "cpu").generate("a\nb", 9)[0].text + "\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([""], "empty"), (["hi", "--top-p", "2"], "top_p"), (["x" * 700], "context"), (["hi", "--device", "gpu"], "gpu")],
    ids=["empty", "option", "long", "device"],
)
def test_bad_input_gets_one_line(generate, arguments, message):
    status, out, err = generate(*arguments)
    assert (status, out) == (1, "")
    assert re.fullmatch(f"ferrum: .*{message}.*\n", err)


def answers(out):
    return [json.loads(line) for line in out.split("\n")[:-1]]


@pytest.mark.parametrize(
    ("data", "numbers"),
    [
        ("hi\nné\u2028e\n", [1, 2]),
        ("\ufeffhi \r\n\r\n \t\r\nné\u2028e", [1, 4]),
        ("\nhi\rné\u2028e\r", [2, 3]),
    ],
    ids=["clean", "windows", "carriage returns"],
)
@pytest.mark.parametrize("suffix", ["txt", "JSONL", "-"])
def test_a_file_of_prompts(suffix, data, numbers, generate, llama, tmp_path, monkeypatch):
    path, prompts = tmp_path / f"prompts.{suffix}", ["hi", "né\u2028e"]
    if suffix == "JSONL":
        data = data.replace("hi", '"hi"').replace(prompts[1], f'"{prompts[1]}"')
    path.write_bytes(data.encode())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data.encode())))
    status, out, _ = generate("--raw", "--prompts", "-" if suffix == "-" else str(path))
    expected = zip(numbers, prompts, LLM(llama, "cpu").generate(prompts, 9), strict=True)
    assert status == 0
    assert answers(out) == [{"line": n, "input": p, "text": r.text, "finish_reason": "length"} for n, p, r in expected]


TWO = ['Say "hi", twice', "é;\nb"]


@pytest.mark.parametrize(
    ("name", "data", "numbers"),
    [
        ("a.csv", 'prompt\n"Say ""hi"", twice"\n"é;\nb"\n', [2, 3]),
        ("a.csv", 'prompt\nSay "hi", twice\n"é;\nb"', [2, 3]),
        ("a.CSV", '\ufeffid,Prompt \r\n1, "Say ""hi"", twice"\r\n,\r\n2,"é;\r\nb",,\r\n', [2, 4]),
        ("a.csv", 'My prompts;\n\nprompt;id\n"Say ""hi"", twice";1\n"é;\nb";2\n', [4, 5]),
        ("a.tsv", 'id\tprompt\n1\tSay "hi", twice\n2\t"é;\nb"\n', [2, 3]),
        ("a.csv", '```csv\nprompt\nSay "hi", twice\n"é;\nb"\n```\n', [3, 4]),
        ("a.json", json.dumps(TWO), [1, 2]),
        ("a.json", "\ufeff" + json.dumps([{"prompt": each} for each in TWO], indent=2).replace("\n", "\r\n"), [1, 2]),
        ("a.json", "\n\n".join(map(json.dumps, TWO)), [1, 3]),
    ],
    ids=range(9),
)
def test_csv_and_json_as_people_save_them(name, data, numbers, tmp_path):
    (tmp_path / name).write_bytes(data.encode())
    lines = read_prompts(str(tmp_path / name), None)
    assert [(line.number, line.prompt) for line in lines] == list(zip(numbers, TWO, strict=True))


def test_a_csv_row_keeps_its_cells(generate, tmp_path):
    (path := tmp_path / "questions").write_text("id,question\n007,hi\n")
    (result,) = answers(generate("--prompts", str(path), "--column", "question")[1])
    assert (result["input"], result["text"] + "\n") == ({"id": "007", "question": "hi"}, generate("hi")[1])


def test_brackets_alone_make_no_json_and_a_list_of_messages_is_one_chat(tmp_path):
    (tmp_path / "a.txt").write_text("[INST] hi\n[1] ho")
    assert [line.prompt for line in read_prompts(str(tmp_path / "a.txt"), None)] == ["[INST] hi", "[1] ho"]
    chat = [{"role": "system", "content": "be"}, {"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    (tmp_path / "a.json").write_text(json.dumps(chat, indent=1))
    assert [line.prompt for line in read_prompts(str(tmp_path / "a.json"), None)] == [chat]


def test_json_lines_keep_their_fields(generate, tmp_path):
    records = ["hi", {"prompt": "hi", "id": "007", "text": "\ud83d"}, {"messages": [{"role": "user", "content": "hi"}]}]
    (path := tmp_path / "prompts").write_text("\n".join(map(json.dumps, records)))
    results = answers(generate("--prompts", str(path), "--format", "jsonl")[1])
    assert [result["input"] for result in results] == records
    assert {result["text"] + "\n" for result in results} == {generate("hi")[1]}


def test_json_lines_carry_options_over_the_commands(generate, tmp_path):
    records = [
        {"prompt": "hi", "max_new_tokens": 2, "n": 2, "logit_bias": {"5": 100}, "logprobs": 0},
        {"prompt": "hi", "max_new_tokens": None},
    ]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    first, second, plain = answers(generate("--prompts", str(path))[1])
    assert [result["line"] for result in (first, second, plain)] == [1, 1, 2]
    assert (first["token_ids"], second["token_ids"], len(first["logprobs"])) == ([5, 5], [5, 5], 2)
    assert plain["text"] + "\n" == generate("hi")[1]


def test_a_schema_from_a_file_and_an_answer_that_is_cut_short(generate, folder, tmp_path):
    edit_config(folder, eos_token_id=300)
    (path := tmp_path / "schema.json").write_text('{"const": [1, 2]}', "utf-8-sig")
    for most, expected in (("9", "[1, 2]\n"), ("2", "[1\n")):
        _, out, err = generate("hi", "--model", str(folder), "--json-schema", str(path), "--max-new-tokens", most)
        assert (out, "cut short" in err) == (expected, most == "2")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'"hi"\n{"prompt": "hi", "top_p": 2}', "line 2 of .*: top_p must be"),
        ("a.jsonl", b'{"prompt": "hi", "id": 2, "n": "2"}', "line 1 of .*: n must be"),
        ("a.jsonl", b'{"prompt": "hi", "max_tokens": 2}', 'line 1 of .* has "max_tokens", which is called "max_new'),
        ("a.jsonl", b'"hi"\n\n{"prompt": ', "line 3 of .* is not one JSON value"),
        ("a.jsonl", b'"hi"\n{"question": "hi"}', "line 2 of .* must be a string"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": null}]}', "line 1 of .* must be a string"),
        ("a.jsonl", b'{"prompt": "a", "messages": []}', "line 1 of .* has both"),
        ("a.jsonl", b'{"prompt": ""}', "line 1 of .* has an empty prompt"),
        ("a.txt", b'{"prompt": "hi"}', "line 1 of .* may be JSON or text"),
        ("a.txt", b'[\n "hi"\n]', "line 1 of .* may be JSON or text"),
        ("a.txt", b'["hi", "ho"]', "line 1 of .* may be JSON or text"),
        ("a.txt", b"id,prompt\n1,hi", "line 1 of .* may be a CSV header or text"),
        ("a.json", b'[\n "hi",\n "ho",,\n]', "line 3 of .* is not one JSON value"),
        ("a.json", b'["hi", 3]', "item 2 of .* must be a string"),
        ("a.json", b"[]", ".* holds no prompt"),
        ("a.csv", b"hi\nho", ".* has no header with a column 'prompt'.*--column.*--format text"),
        ("a.csv", b"question,kind\nhi,prompt\nho,prompt", ".* has no header"),
        ("a.csv", b"id,prompt\n1,hi, you", "line 2 of .* has more cells than the header"),
        ("a.csv", b"id,prompt\n1,hi\n2", "line 3 of .* has an empty prompt"),
        ("a.csv", b'prompt\nhi\n"ho\nhum', "line 3 of .* is not valid CSV"),
        ("a.csv", b"prompt,prompt\nhi,ho", "line 1 of .* has two columns named 'prompt'"),
        ("a.csv", b"prompt\n", ".* holds no prompt"),
        ("a.txt", b"hi\ncaf\xe9", "line 2 of .* is not UTF-8"),
        ("a.txt", "hi".encode("utf-16-le"), "line 1 of .* holds a zero byte"),
        ("a.txt", b"hi\n\n" + b"x" * 700, "line 3 of .* has 711 tokens"),
        ("a.txt", b"\n \n", ".* holds no prompt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_before_any_runs(name, data, message, generate, tmp_path):
    (tmp_path / name).write_bytes(data)
    status, out, err = generate("--prompts", str(tmp_path / name))
    assert (status, out) == (1, "")
    assert re.fullmatch(f"ferrum: {message}.*\n", err)


def test_chat_remembers_until_it_is_cleared(llama, capsys, monkeypatch):
    llm, turns, expected = LLM(llama, "cpu"), [{"role": "system", "content": "be"}], []
    for question in ("hi", "more"):
        turns.append({"role": "user", "content": question})
        expected.append(llm.generate([turns], 9)[0].text)
        turns.append({"role": "assistant", "content": expected[-1]})
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffhi\r\n\nmore\n/clear\nhi\n", newline=""))
    assert main(["chat", "--model", str(llama), "--device", "cpu", "--max-new-tokens", "9", "--system", "be"]) == 0
    assert capsys.readouterr().out == "".join(f"{text}\n" for text in [*expected, expected[0]])


def test_a_chat_that_the_template_refuses(llama):
    llm = LLM(llama, "cpu")
    llm.tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(ValueError, match="refuses prompt 0: roles must alternate"):
        llm.generate([[{"role": "user", "content": "hi"}]])


def test_a_terminal_obeys_nothing_that_the_model_says(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    terminal.show("[red]é\x1b[2J\r\t\n")
    assert capsys.readouterr().out == "[red]é\\x1b[2J\\x0d\t\n"


def test_info_as_a_module():
    out = subprocess.check_output([sys.executable, "-m", "torch_ferrum", "info"], text=True)
    assert torch.__version__ in out
    assert re.search(r"^cpu .*\n(.*\n)*.*free memory: \d", out, re.MULTILINE)


def test_importing_is_light_and_llm_says_what_to_install():
    script = """
import sys, threading, torch, torch_ferrum, torch_ferrum.cli
assert not {"transformers", "safetensors"} & set(sys.modules)
assert threading.active_count() == 1 and not torch.cuda.is_initialized()
sys.modules["transformers"] = None
from torch_ferrum import LLM
"""
    failed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "LLM needs transformers: pip install 'torch_ferrum[models]'" in failed.stderr
