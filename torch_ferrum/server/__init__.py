"""OpenAI's protocol over `LLM`. Needs the `serve` extra."""

from importlib.util import find_spec

if missing := [name for name in ("fastapi", "uvicorn", "llguidance") if find_spec(name) is None]:
    raise ModuleNotFoundError(
        f"the server needs {' and '.join(missing)}: pip install 'torch_ferrum[serve]'", name=missing[0]
    )

from torch_ferrum.server.app import create_app

__all__ = ["create_app"]
