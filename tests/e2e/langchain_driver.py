"""An agent's tool calls through langchain-k8s, in an environment of its own. Prints JSON."""

import json
import os
from pathlib import Path

from langchain_k8s import KubernetesSandbox

PATH = "/workspace/src/a.py"

with KubernetesSandbox(warmpool_name="python") as box:
    seen = {"braces": box.execute("mkdir -p x/{a,b} && echo $PWD/x/*").output}
    assert box.write(PATH, "print('one')\n").error is None
    assert box.edit(PATH, "one", "two").error is None
    seen["read"] = box.read(PATH).file_data["content"].strip()
    seen["run"] = box.execute(f"python {PATH}").output
    seen["grep"] = [[each["path"], each["line"]] for each in box.grep("two", "/workspace").matches]
    seen["glob"] = [Path(each["path"]).name for each in box.glob("**/*.py", "/workspace").matches]
    content = os.urandom(400_000)
    assert box.upload_files([("/tmp/large", content)])[0].error is None
    seen["large"] = box.download_files(["/tmp/large"])[0].content == content
    slow = box.execute("echo before; sleep 60", timeout=2)
    seen["timeout"] = [slow.exit_code, slow.output.split()[0] if slow.output else ""]
    seen["survived"] = box.execute(f"python {PATH}").output
print(json.dumps(seen))
