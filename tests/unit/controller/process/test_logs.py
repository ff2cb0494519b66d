import json
import subprocess
import sys

FAILING_CALLBACK = """
import asyncio
from controller import configure_logging

async def main():
    asyncio.get_running_loop().call_soon(lambda: 1 / 0)
    await asyncio.sleep(0)

configure_logging()
asyncio.run(main())
"""


def test_what_the_event_loop_reports_is_one_json_line():
    ran = subprocess.run([sys.executable, "-c", FAILING_CALLBACK], capture_output=True, check=True)
    [line] = map(json.loads, ran.stderr.splitlines())
    assert (line["level"], line["logger"]) == ("error", "asyncio")
    assert "ZeroDivisionError" in line["exception"]
