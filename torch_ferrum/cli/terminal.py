"""Shows a model's text."""

import sys

_CONTROLS = {code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\t\n"}


def show(text: str) -> None:
    """A terminal would obey control characters, so it gets them spelled out. Pipes and files get the text as it is."""
    print(text.translate(_CONTROLS) if sys.stdout.isatty() else text, end="", flush=True)
