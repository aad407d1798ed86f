"""A real SGLang server on the CPU, and a proxy in front of it that can spoil requests and replies."""

import contextlib
import http.server
import json
import os
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import urllib3

LAUNCH = Path(__file__).parents[1] / "launch"
KEY = "a-key-for-tests"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class RealServer:
    def __init__(self, venv, model, log):
        port = free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", log
        flags = ["--dtype", "float32", "--context-length", "512", "--skip-server-warmup"]
        flags += ["--api-key", KEY, "--admin-api-key", KEY]
        self.command = [LAUNCH / "sglang_server.sh", venv, "cpu", model, str(port), *flags]

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, start_new_session=True)

    def wait(self):
        while self.process.poll() is None:
            with contextlib.suppress(urllib3.exceptions.HTTPError):
                if urllib3.request("GET", f"{self.url}/ready", retries=False).status == 200:
                    return
            time.sleep(0.5)
        raise RuntimeError(self.log.read_text()[-3000:])

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextlib.contextmanager
def proxy(url, fault=lambda route, body, forward: forward(body)):
    """`fault` returns a status and a reply, or None to drop the connection. Yields the proxy's address."""
    pool = urllib3.PoolManager(maxsize=64, retries=False)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            def forward(body):
                headers = {"Authorization": self.headers.get("Authorization", "")}
                reply = pool.request(self.command, url + self.path, json=body, headers=headers)
                return reply.status, reply.json() if reply.data else None

            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with contextlib.suppress(urllib3.exceptions.HTTPError, ConnectionError):
                if answer := fault(self.path, json.loads(sent) if sent else None, forward):
                    self.send_response(answer[0])
                    self.end_headers()
                    self.wfile.write(json.dumps(answer[1]).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Listener(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Listener(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
