"""Runs `whelp serve` for a test, on a free port of the loopback interface."""

import http.client
import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

from conftest import DEVICE, REPOSITORY, Whelp


@dataclass
class Server:
    url: str
    """As in "http://127.0.0.1:41234", with no slash at the end."""
    process: subprocess.Popen
    errors: IO[bytes]

    def log(self):
        """Its standard error so far."""
        return Path(self.errors.name).read_text(encoding="utf-8", errors="replace")

    def connect(self):
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=120)

    def send(self, path, body=None, headers=None, method=None):
        """The connection, with a request sent on it. A dict goes as JSON, and an iterator in chunks."""
        connection = self.connect()
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def ask(self, *args, **options):
        """The whole response, with its body in `text`."""
        with self.send(*args, **options).getresponse() as response:
            response.text = response.read().decode()
        return response


def error_of(response, status):
    """Checks the status and OpenAI's shape."""
    assert response.status == status, response.text
    assert response.headers["Content-Type"] == "application/json"
    error = json.loads(response.text)["error"]
    assert list(error) == ["message", "type", "param", "code"]
    return error


@contextmanager
def serve(model, *flags, env=None):
    """Yields the Server once it listens. The flags override the tests' device; `env` adds to the environment."""
    whelp = Whelp(Path(os.environ.get("WHELP", REPOSITORY / "build" / "bin" / "whelp")).resolve())
    inherited = {name: value for name, value in os.environ.items() if name != "WHELP_API_KEY"}
    args = ("serve", model, "--port", 0, "--json", "--device", DEVICE, *flags)
    with (
        tempfile.NamedTemporaryFile() as errors,
        whelp.start(*args, stderr=errors, env=inherited | {"HF_HUB_OFFLINE": "1"} | (env or {})) as process,
    ):
        try:
            server = Server("", process, errors)
            line = process.stdout.readline()
            assert line, server.log()
            server.url = json.loads(line)["url"]
            yield server
            process.terminate()
            assert process.wait(timeout=60) == 0, server.log()
        finally:
            process.kill()
