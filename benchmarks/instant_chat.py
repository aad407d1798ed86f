"""This chat endpoint replies at once, by rule, so that a timing of `draft` or of the judge is of our own work alone."""

import contextlib
import json
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from boundary_jax.drafting.briefs import ONE_HOP, READER


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    answers: dict[str, str] = {}  # noqa: RUF012

    def reply(self, instruction: str, material: str) -> str:
        """The writer asks for a passage's longest word, the reader recalls it, and all else gets a no."""
        if instruction.startswith(ONE_HOP.instruction):
            words = [word for word in json.loads(material)["passage"].split() if word.isalpha()][:12]
            answer = max(words, key=len, default="")
            question = f"What goes with {' '.join(word for word in words if word != answer)}?"
            self.answers[question] = answer
            return f"Answer: {answer}\nQuestion: {question}"
        return self.answers[json.loads(material)["question"]] if instruction.startswith(READER.instruction) else "No"

    def do_POST(self) -> None:
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        content = self.reply(messages[0]["content"], messages[-1]["content"])
        body = json.dumps({"choices": [{"message": {"content": content}}]}).encode()
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class _Server(ThreadingHTTPServer):
    request_queue_size = 64  # The default of 5 would make the clients' first connections wait a second.


@contextlib.contextmanager
def instant_chat() -> Iterator[str]:
    """Serves on loopback, and yields the API's root."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
