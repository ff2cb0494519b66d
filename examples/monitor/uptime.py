"""Stands for a vendor's SDK: it blocks, and knows nothing of Kubernetes."""

import json
import os
from typing import Any
from urllib.request import Request, urlopen


def call(method: str, path: str, body: object = None) -> Any:
    request = Request(os.environ["UPTIME_URL"] + path, json.dumps(body).encode(), method=method)
    with urlopen(request, timeout=10) as response:
        return json.load(response)


def find_check(tag: str) -> dict[str, Any] | None:
    return next(iter(call("GET", f"/checks?tag={tag}")), None)


def create_check(tag: str, url: str) -> dict[str, Any]:
    """A tag can be used once: a second create returns the first one's check."""
    created: dict[str, Any] = call("POST", "/checks", {"tag": tag, "url": url})
    return created


def update_check(check_id: str, url: str) -> None:
    call("PUT", f"/checks/{check_id}", {"url": url})


def delete_check(check_id: str) -> None:
    """It takes a while. The check can be found until then."""
    call("DELETE", f"/checks/{check_id}")
