"""An agent's program, for any version of E2B's Python SDKs. It has only their variables."""

import asyncio
import os
import sys
from importlib.metadata import version

import e2b
import httpx
from e2b_code_interpreter import AsyncSandbox, Sandbox

assert version("e2b") == sys.argv[1]
assert "KUBECONFIG" not in os.environ
PROXY = {"proxy": sys.argv[2]} if sys.argv[2:] else {}


def in_sync():
    with e2b.Sandbox.create(envs={"A": "b"}, metadata={"by": "sync"}, timeout=120, **PROXY) as box:
        box.files.write("/home/user/a.txt", "text")
        assert box.commands.run("cat ~/a.txt; echo $A $PWD").stdout == "textb /workspace\n"
        assert [each.name for each in box.files.list("/home/user") if each.size == 4] == ["a.txt"]
        listed = e2b.Sandbox.list(e2b.SandboxQuery(metadata={"by": "sync"}), **PROXY).next_items()
        assert [each.sandbox_id for each in listed] == [box.sandbox_id]
        assert httpx.get(box.download_url("a.txt"), **PROXY).text == "text"
        try:
            box.commands.run("id", user="root")
            raise AssertionError("it ran")
        except e2b.InvalidArgumentException as error:
            said = str(error)
        assert "runs everything as 'agent'" in said
        watch = box.files.watch_dir("/home/user")
        terminal = box.pty.create(e2b.PtySize(rows=5, cols=50))
        box.pty.send_stdin(terminal.pid, b"stty size > size; exit\n")
        terminal.wait()
        assert box.files.read("size") == "5 50\n"
        assert "size" in [each.name for each in watch.get_new_events()]
        assert box.get_metrics()[-1].mem_used > 2**20
        box.set_timeout(60)
        taken = box.create_snapshot()
        with e2b.Sandbox.create(taken.snapshot_id, **PROXY) as later:
            assert later.files.read("a.txt") == "text"
        assert e2b.Sandbox.delete_snapshot(taken.snapshot_id, **PROXY)
    assert not box.is_running()
    with Sandbox.create(**PROXY) as box:
        assert box.run_code("import sys; 'pandas' in sys.modules").text == "True"


async def in_async():
    async with await AsyncSandbox.create(**PROXY) as box:
        await box.run_code("x = 41")
        await box.pause()
        assert (await box.get_info()).state == "paused"
        same = await AsyncSandbox.connect(box.sandbox_id, **PROXY)
        assert (await same.run_code("x + 1")).text == "42"
        context = await same.create_code_context()
        assert (await same.run_code("x", context=context)).error.name == "NameError"
        waiting = await same.commands.run("read a; echo $a", background=True, stdin=True)
        await same.commands.send_stdin(waiting.pid, "in\n")
        assert (await waiting.wait()).stdout == "in\n"


in_sync()
asyncio.run(in_async())
print("passed")
