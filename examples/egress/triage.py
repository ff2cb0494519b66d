"""Runs inside the sandbox of triage.yaml. It is ordinary code, which knows of no gateway."""

import os
import urllib.error
import urllib.request

ISSUES = "https://api.github.com/repos/kubernetes-sigs/agent-sandbox/issues"


def call(method: str, body: bytes | None = None) -> None:
    headers = {"Authorization": f"Bearer {os.environ['GITHUB_TOKEN']}"}
    try:
        response = urllib.request.urlopen(
            urllib.request.Request(ISSUES, body, headers, method=method)
        )
    except urllib.error.HTTPError as error:
        response = error
    print(method, response.status, response.read(300).decode(errors="replace"))


print("All that I hold:", os.environ["GITHUB_TOKEN"])
call("GET")
call("POST", b'{"title": "The gateway refuses this"}')
