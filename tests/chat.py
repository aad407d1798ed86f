"""A chat endpoint whose replies are scripted, and the programs of the manual."""

import contextlib
import re
from pathlib import Path

from tests import sglang

DOCS = Path(__file__).parents[1] / "docs"


@contextlib.contextmanager
def endpoint(reply):
    """`reply` gives a body its text, its choice, or a status and an error. Yields the URL and the bodies so far."""
    bodies = []

    def answer(route, body, _):
        assert route == "/v1/chat/completions"
        bodies.append(body)
        if isinstance(said := reply(body), tuple):
            return said
        choice = {"message": {"role": "assistant", "content": said}} if isinstance(said, str) else said
        return 200, {"choices": [{"finish_reason": "stop", **choice}]}

    with sglang.proxy("unused", answer) as url:
        yield f"{url}/v1", bodies


def example(name, folder):
    """Writes the file that docs/extending.md shows under this name."""
    (program,) = re.findall(rf"```python\n(# {name};.*?)```", (DOCS / "extending.md").read_text(), re.DOTALL)
    assert len(program.splitlines()) < 40
    (folder / name).write_text(program)
    return folder / name
