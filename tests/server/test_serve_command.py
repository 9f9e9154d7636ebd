import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from serving import NAME, complete

from torch_ferrum import cli


def test_sigterm_drains(checkpoint):
    """The command also listens on loopback, takes its key from the environment, and logs no prompt."""
    command = [sys.executable, "-m", "torch_ferrum", "serve", "--model", checkpoint, "--device", "cpu", "--port", "0"]
    environment = os.environ | {"FERRUM_API_KEY": "secret", "PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": Path(__file__).parents[2]}
    with subprocess.Popen([*command, "--served-model-name", NAME], env=environment, **pipes) as server:
        try:
            url = next(line for line in server.stdout if line.startswith("Serving at http://127.0.0.1:")).split()[-1]
            with openai.OpenAI(base_url=url, api_key="secret", max_retries=0) as client:
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(api_key="wrong").models.list()
                with pytest.raises(openai.BadRequestError):
                    complete(client, "private", n="private")
                fields = {"max_tokens": 600, "n": 16, "ignore_eos": True, "stream_options": {"include_usage": True}}
                chunks = complete(client, "private", stream=True, **fields)
                server.send_signal(signal.SIGTERM)
                assert list(chunks)[-1].usage.completion_tokens == 16 * 600
            assert (server.communicate(timeout=30)[0], server.returncode) == ("", 0)
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--tensor-parallel"], "cannot use --tensor-parallel"),
        (["--api-key", ""], "the API key is empty"),
        (["--port", "70000"], "from 0 to 65535"),
        (["--response-template", __file__], "is not valid JSON"),
        ([], "cannot listen on port"),
    ],
)
def test_refusals_do_not_wait_for_the_model(capsys, tmp_path, arguments, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert cli.main(["serve", "--model", str(tmp_path), "--port", str(taken.getsockname()[1]), *arguments]) == 1
    assert cause in capsys.readouterr().err
