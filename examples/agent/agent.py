"""An agent's loop: give a sandbox some data, run code that a model wrote, and retry on errors.

Run it with the KUBECONFIG that `sandboxctl up` prints. `propose` is where a model would be called.
"""

import json

from k8s_agent_sandbox.models import SandboxdRouterTunnelConnectionConfig
from k8s_agent_sandbox.sandbox import Sandbox
from k8s_agent_sandbox.sandbox_client import SandboxClient

ATTEMPTS = 3
SALES = "region,amount\nnorth,40\nsouth,7.5\nnorth,2\n"
PROGRAM = """
import collections, csv, json
totals = collections.Counter()
for row in csv.DictReader(open("sales.csv")):
    totals[row["region"]] += {number}(row["amount"])
    print("counted", row["region"], flush=True)
json.dump(totals, open("report.json", "w"))
"""


def propose(last_error: str) -> str:
    """Like a model, it gets it wrong at first, and learns from the traceback."""
    return PROGRAM.format(number="float" if "ValueError" in last_error else "int")


def attempt(sandbox: Sandbox, code: str) -> str | None:
    """Show the output as it comes. Return the errors, or None if it worked."""
    assert sandbox.files
    assert sandbox.commands
    sandbox.files.write("main.py", code)
    errors = b""
    with sandbox.commands.start("timeout 30 python main.py") as process:
        for event in process.events():
            if event.type == "stdout":
                print(event.data.decode(errors="replace"), end="")
            elif event.type == "stderr":
                errors += event.data
            elif event.type == "exit" and event.exit_code == 0:
                return None
    return errors.decode(errors="replace")


def main() -> None:
    # This way of connecting speaks the REST and gRPC API, which can stream.
    with SandboxClient[Sandbox](SandboxdRouterTunnelConnectionConfig()) as client:
        # The deadline removes the sandbox even if this process is killed.
        sandbox = client.create_sandbox("python", shutdown_after_seconds=600)
        assert sandbox.files
        sandbox.files.write("sales.csv", SALES)
        error: str | None = ""
        for number in range(1, ATTEMPTS + 1):
            print(f"Attempt {number}, in {sandbox.sandbox_id}")
            if (error := attempt(sandbox, propose(error or ""))) is None:
                print("report.json:", json.loads(sandbox.files.read("report.json")))
                return
            print("It failed:", error.strip().rpartition("\n")[2])
    raise SystemExit(f"No luck in {ATTEMPTS} attempts.")


if __name__ == "__main__":
    main()
