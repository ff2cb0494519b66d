"""`sandboxctl demo interpreter`, which runs this file as an agent's own program.

It imports nothing of ours, and has no kubeconfig: only E2B's SDK, and its three variables.
"""

import base64
import sys
import tempfile
import time
from pathlib import Path

_SALES = """month,region,revenue
Jan,North,120
Jan,South,80
Feb,North,135
Feb,South,110
Mar,North,160
Mar,South,155
"""
_CELLS = {
    "Reading it with pandas": "import pandas as pd\nsales = pd.read_csv('sales.csv')\nlen(sales)",
    "A second cell, which has the first one's variables": (
        "totals = sales.groupby('month', sort=False).revenue.sum()\nprint(totals.to_string())"
    ),
    "Drawing a chart": (
        "import matplotlib.pyplot as plt\n"
        "plt.bar(totals.index, totals)\nplt.title('Revenue')\nplt.show()"
    ),
}


def main() -> None:
    from e2b_code_interpreter import Sandbox  # type: ignore[import-untyped]

    began = time.monotonic()

    def done(step: str, detail: str = "") -> None:
        nonlocal began
        print(f"{step} ({(time.monotonic() - began) * 1000:.0f} ms)")
        print("".join(f"    {line}\n" for line in detail.splitlines()), end="", flush=True)
        began = time.monotonic()

    with Sandbox.create() as sandbox:
        done("Sandbox.create()", sandbox.sandbox_id)
        done("Uploading a CSV file", sandbox.files.write("sales.csv", _SALES).path)
        for step, code in _CELLS.items():
            cell = sandbox.run_code(code)
            if cell.error:
                sys.exit(cell.error.traceback)
            done(step, "".join(cell.logs.stdout) or cell.text or "")
    [figure] = cell.results
    assert figure.chart
    assert figure.png
    bars = ", ".join(f"{bar.label} {bar.value}" for bar in figure.chart.elements)
    image = Path(tempfile.mkdtemp(prefix="sandbox-demo-"), "chart.png")
    image.write_bytes(base64.b64decode(figure.png))
    print(f"    As data: {figure.chart.title}: {bars}\n    As an image: {image}")


if __name__ == "__main__":
    main()
