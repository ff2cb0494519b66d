"""The rules that Go documents for HTTPS_PROXY and NO_PROXY."""

import pytest

from api.proxies import proxy_to, proxy_url


@pytest.mark.parametrize(
    ("no_proxy", "url", "direct"),
    [
        ("", "https://api.test", False),
        ("", "https://localhost:6443", True),
        ("", "https://127.0.0.9", True),
        ("", "https://[::1]", True),
        ("*", "https://api.test", True),
        ("*", "https://10.0.0.1", True),
        ("10.0.0.0/16", "https://10.0.0.1", True),
        ("10.0.0.0/16", "https://10.1.0.1", False),
        ("10.0.0.0/16", "https://api.test", False),
        ("a.test, 10.0.0.1 ,", "https://10.0.0.1", True),
        ("0.0.1", "https://10.0.0.1", False),
        ("10.0.0.1:443", "https://10.0.0.1", True),
        ("10.0.0.1:443", "https://10.0.0.1:6443", False),
        ("fd00::/8", "https://[fd00::1]", True),
        ("fd00::1", "https://[fd00:0::1]", True),
        ("[fd00::1]:6443", "https://[fd00::1]:6443", True),
        ("API.test", "https://api.TEST", True),
        ("api.test", "https://east.api.test", True),
        ("api.test", "https://myapi.test", False),
        (".api.test", "https://api.test", False),
        (".api.test", "https://east.api.test", True),
        ("*.api.test", "https://east.api.test", True),
        ("api.test:6443", "https://api.test", False),
    ],
)
def test_no_proxy(monkeypatch, no_proxy, url, direct):
    monkeypatch.setenv("HTTPS_PROXY", "upper.test:3128")
    monkeypatch.setenv("https_proxy", "lower.test:3128")
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.setenv("no_proxy", no_proxy)
    assert proxy_to(url) == ("" if direct else "http://upper.test:3128")


@pytest.mark.parametrize("text", ["ftp://me:hidden@proxy", "http://me:hidden@", "me:hidden@p:x"])
def test_a_bad_proxy_is_not_quoted(text):
    with pytest.raises(ValueError, match="must be HOST:PORT") as raised:
        proxy_url(text, ("http",))
    assert "hidden" not in str(raised.value)
