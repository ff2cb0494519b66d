import asyncio
import base64
import json

import pytest

from tests.support.e2b import e2b
from tests.support.sandboxd import AS_PROCESS_ONE, call, running_sandboxd


async def test_cells(team, tmp_path):
    box = await team.create(envs={"WHO": "claim"})
    await box.files.write("re.py", "raise SystemExit")
    first = await box.run_code(
        "import os, sys, time\nx = 41\nprint('out'); print('err', file=sys.stderr)"
    )
    assert (first.logs.stdout, first.logs.stderr, first.results) == (["out\n"], ["err\n"], [])
    second = await box.run_code("x + 1")
    assert (second.text, second.execution_count) == ("42", 2)
    failed = (await box.run_code("def f():\n    1 / 0\nf()")).error
    assert (failed.name, failed.value) == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in failed.traceback
    assert "\x1b" not in failed.traceback
    for envs, expected in (({"WHO": "cell", "N": "1"}, ["cell", "1"]), (None, ["claim", None])):
        cell = await box.run_code("[os.getenv('WHO'), os.getenv('N')]", envs=envs)
        assert cell.results[0].json == expected
    assert (await box.run_code("!echo $WHO")).logs.stdout == ["claim\r\n"]
    flood = await box.run_code("for n in range(3000): display(n)")
    assert [each.text for each in flood.results] == [str(n) for n in range(3000)]

    began = asyncio.Event()
    endless = "print(1, flush=True)\nwhile True: time.sleep(0.01)"
    running = asyncio.create_task(box.run_code(endless, on_stdout=lambda _: began.set()))
    await began.wait()
    running.cancel()
    with pytest.raises(e2b.TimeoutException):
        await box.run_code("time.sleep(600)", timeout=0.5)
    assert (await box.run_code("x", timeout=20)).text == "41"

    other = await box.create_code_context(cwd=str(tmp_path))
    apart = await box.run_code("import os; 'x' in dir(), os.getcwd()", context=other)
    assert apart.text == repr((False, str(tmp_path)))
    assert other.id in [each.id for each in await box.list_code_contexts()][1:]
    await box.restart_code_context(other)
    assert (await box.run_code("os", context=other)).error.name == "NameError"
    await box.remove_code_context(other)
    with pytest.raises(e2b.NotFoundException):
        await box.run_code("1", context=other)
    with pytest.raises(e2b.SandboxException, match="not in 'r'"):
        await box.run_code("1", language="r")

    assert (await box.run_code("os._exit(7)")).error.name == "DeadKernelError"
    again = await box.run_code("import os; y = 1; os.getppid()")
    assert again.logs.stderr == []
    # Until it is reaped: a process with threads loses its command line before it has ended.
    await box.commands.run(f"kill -9 {again.text}; while kill -0 {again.text}; do sleep 0.01; done")
    after = await box.run_code("y")
    assert after.error.name == "NameError"
    assert "the kernel has ended since the last cell" in after.logs.stderr[0]


async def test_tables_and_charts(team):
    box = await team.create()
    await box.files.write("t.csv", "day,n\n2030-01-02,0.1234567890123456\n2030-01-03,\n")
    table = await box.run_code("import pandas as pd\npd.read_csv('t.csv', parse_dates=['day'])")
    [result] = table.results
    assert result.data == {
        "day": ["2030-01-02T00:00:00", "2030-01-03T00:00:00"],
        "n": [0.1234567890123456, None],
    }
    assert "<table" in result.html
    [grouped] = (await box.run_code("pd.read_csv('t.csv').groupby('day').n.count()")).results
    assert grouped.data == {"day": ["2030-01-02", "2030-01-03"], "n": [1, 0]}
    drawn = await box.run_code(
        "import matplotlib.pyplot as plt\nplt.bar(['a', 'b'], [1, 2])\nplt.show()"
    )
    [figure] = drawn.results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    assert [(bar.label, float(bar.value)) for bar in figure.chart.elements] == [("a", 1), ("b", 2)]


async def test_a_kernel_keeps_a_sandbox_up_only_once_it_holds_something(tmp_path):
    flag = "--kernel-imports=decimal,colorsys"
    with running_sandboxd(tmp_path / "root", flag, wrapper=AS_PROCESS_ONE) as daemon:
        assert "job" not in (await call(daemon.http, "GET", "/usage")).json["secondsSince"]
        code = {"code": "import sys; 'colorsys' in sys.modules"}
        assert (
            b'"text": "True"'
            in (await call(daemon.rest, "POST", "/v1/interpreter/execute", json=code)).body
        )
        assert "job" in (await call(daemon.http, "GET", "/usage")).json["secondsSince"]


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [([], {"PATH": "/nowhere"}, "python3 has ipykernel"), (["--runtime=wasm"], {}, "wasm")],
)
async def test_a_sandbox_with_no_kernel_says_so(tmp_path, flags, env, cause):
    with running_sandboxd(tmp_path / "root", *flags, env=env) as daemon:
        refused = await call(daemon.rest, "POST", "/v1/interpreter/execute", json={"code": "1"})
        assert cause in refused.json["message"]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("os._exit(7)", "it exited with 7"),
        ("os.kill(os.getpid(), 9)", "Killed"),
        ("os.fork() or time.sleep(10); os._exit(1)", "it exited with 1"),
    ],
)
async def test_a_kernels_death_is_noticed_without_a_signal(tmp_path, code, cause):
    """Python can leave a signal unhandled for as long as it polls. Here none arrives at all."""
    (tmp_path / "sitecustomize.py").write_text(
        "import signal, sys\n"
        "if sys.argv[0].endswith('bridge.py'):\n"
        "    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])\n"
    )
    with running_sandboxd(tmp_path / "root", env={"PYTHONPATH": str(tmp_path)}) as daemon:
        cell = {"code": f"import os, time\n{code}"}
        async with asyncio.timeout(60):
            died = await call(daemon.rest, "POST", "/v1/interpreter/execute", json=cell)
        error = json.loads(died.body.splitlines()[-1])
        assert error["name"] == "DeadKernelError"
        assert error["value"].endswith(cause)
