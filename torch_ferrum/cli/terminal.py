"""Shows a model's text."""

import sys
from typing import TextIO

_CONTROLS = {code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\t\n"}


def show(text: str, file: TextIO | None = None) -> None:
    """A terminal would obey control characters, so it gets them spelled out. Pipes and files get the text as it is."""
    file = file or sys.stdout
    print(text.translate(_CONTROLS) if file.isatty() else text, end="", file=file, flush=True)
