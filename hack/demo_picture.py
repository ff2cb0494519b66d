"""`python -m hack.demo_picture`: run `sandboxctl demo`, and draw its output as docs/demo.svg."""

import io
import re
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

_PICTURE = Path(__file__).parent.parent / "docs/demo.svg"
_STYLES = {
    r"^\$ .*": "bold",
    r"(?<= \.\.\. )[\d.]+ s$": "cyan",
    r"^ +> .*": "green",
    r"^ +Claim to Ready: .*": "bold yellow",
}


def draw(output: str) -> str:
    text = Text(f"$ sandboxctl demo\n{output.rstrip()}")
    for pattern, style in _STYLES.items():
        text.highlight_regex(f"(?m){pattern}", style)
    width = max(map(len, text.plain.splitlines())) + 1
    console = Console(record=True, width=width, file=io.StringIO())
    console.print(text)
    svg = console.export_svg(title="agent-sandbox-py", unique_id="demo")
    # The picture must load nothing, but rich names a web font and its own site.
    svg = re.sub(r"\s*(@font-face \{.*?\}|<!--.*?-->)", "", svg, flags=re.DOTALL)
    return svg.replace("Fira Code, monospace", "Menlo, Consolas, DejaVu Sans Mono, monospace")


def main() -> None:
    command = [sys.executable, "-m", "sandboxctl.main", "demo"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(output)
    if "simulated" in output:
        sys.exit("The picture needs real pods: run this on Linux, as root.")
    _PICTURE.write_text(draw(output), encoding="utf-8")


if __name__ == "__main__":
    main()
