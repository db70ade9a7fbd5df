import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from bdlrun.data import downloads


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("BDLRUN_OFFLINE", "1")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests[self.path] += 1
        fault = server.faults.pop(0) if server.faults else None
        content = server.files.get(self.path)
        if content is None or fault == "busy":
            self.send_error(404 if content is None else 503)
            return
        content = {"wrong": content[::-1], "page": b"<html>Sign in</html>"}.get(fault, content)
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        half = len(content) // 2
        self.wfile.write(content[:half])
        if fault in ("stall", "slow"):
            server.closing.wait(5 if fault == "stall" else 0.1)
        if fault not in ("stall", "truncate"):
            self.wfile.write(content[half:])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch, offline):
    """Serves `server.files` on loopback, spoiling one response for each of `server.faults`."""
    httpd = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    httpd.files, httpd.faults, httpd.requests = {}, [], Counter()
    httpd.closing = threading.Event()
    httpd.url = f"http://127.0.0.1:{httpd.server_port}"
    transfer = downloads._transfer

    def transfer_from_loopback(url, *arguments, **named):
        is_local = url.startswith("http://127.0.0.1:")
        transfer(url if is_local else re.sub(r"^.*/", httpd.url + "/", url), *arguments, **named)

    # Every built-in address leads to the same file name on this server.
    monkeypatch.setattr(downloads, "_transfer", transfer_from_loopback)
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("BDLRUN_OFFLINE")
    threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
    yield httpd
    httpd.closing.set()
    httpd.shutdown()
    httpd.server_close()
