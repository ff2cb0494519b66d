"""An origin for the egress tests: an API, a git server and a package index, all behind one token.

It runs as a pod's command, so it can use only the standard library and git.
"""

import base64
import gzip
import http.server
import io
import json
import os
import subprocess
import zipfile

TOKEN = os.environ.get("TOKEN", "")
REPOSITORY = "/tmp/app"
WHEEL = "greeting-1.0-py3-none-any.whl"
SOURCES = {
    "app.py": "def page():\n    return 'broken'\n",
    "test_app.py": "import unittest, app, greeting\n"
    "class Page(unittest.TestCase):\n"
    "    def test(self): self.assertEqual(app.page(), 'mended')\n",
}


def git(*arguments, **options):
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    return subprocess.run(
        ["git", *author, *arguments], check=True, capture_output=True, **options
    ).stdout


def wheel():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("greeting.py", "print('installed')")
        archive.writestr(
            "greeting-1.0.dist-info/METADATA",
            "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
        )
        archive.writestr(
            "greeting-1.0.dist-info/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        )
        archive.writestr("greeting-1.0.dist-info/RECORD", "")
    return packed.getvalue()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def serve(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        scheme, _, given = self.headers.get("Authorization", "").partition(" ")
        token = base64.b64decode(given).decode().partition(":")[2] if scheme == "Basic" else given
        print(json.dumps({"method": self.command, "path": self.path, "token": token}), flush=True)
        if token != TOKEN:
            self.answer(b"who?", "text/plain", 401, {"WWW-Authenticate": 'Basic realm="forge"'})
        elif self.path == "/app.git/info/refs?service=git-upload-pack":
            refs = git("upload-pack", "--stateless-rpc", "--advertise-refs", REPOSITORY)
            self.answer(
                b"001e# service=git-upload-pack\n0000" + refs,
                "application/x-git-upload-pack-advertisement",
            )
        elif self.path == "/app.git/info/refs?service=git-receive-pack":
            refs = git("receive-pack", "--stateless-rpc", "--advertise-refs", REPOSITORY)
            self.answer(
                b"001f# service=git-receive-pack\n0000" + refs,
                "application/x-git-receive-pack-advertisement",
            )
        elif self.path == "/app.git/git-upload-pack":
            pack = git("upload-pack", "--stateless-rpc", REPOSITORY, input=body)
            self.answer(pack, "application/x-git-upload-pack-result")
        elif self.path == "/simple/greeting/":
            self.answer(f'<a href="/simple/{WHEEL}">{WHEEL}</a>'.encode(), "text/html")
        elif self.path.endswith(WHEEL):
            self.answer(wheel(), "application/zip")
        else:
            echo = gzip.compress(f"issues for {self.headers['Authorization']}".encode())
            self.answer(echo, "text/plain", 200, {"Content-Encoding": "gzip", "X-Token": token})

    def answer(self, body, content_type, status=200, headers=()):
        self.send_response(status)
        for name, value in {
            "Content-Type": content_type,
            "Content-Length": len(body),
            **dict(headers),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass

    do_GET = do_POST = serve


if __name__ == "__main__":
    git("init", "--initial-branch=main", REPOSITORY)
    for name, content in SOURCES.items():
        with open(f"{REPOSITORY}/{name}", "w") as file:  # noqa: PTH123
            file.write(content)
    git("add", ".", cwd=REPOSITORY)
    git("commit", "--message=the first commit", cwd=REPOSITORY)
