"""The judge's and the writer's replies, which share their commits."""

import pytest

from boundary_jax import chat

CHATS = [[{"role": "user", "content": text}] for text in "abcd"]


def replies(cache, ask):
    return chat.cached_replies(CHATS, list, ask, cache)


def asked_again(cache):
    """Returns what another process would have to ask for."""
    asked = []

    def ask(missing, _):
        asked.extend(each[0]["content"] for each in missing)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        replies(cache, ask)
    return "".join(asked)


def test_replies_reach_the_disk_each_second_and_at_an_interruption(tmp_path, monkeypatch):
    cache, now, unsaved = tmp_path / "replies.sqlite", [0.0], []
    monkeypatch.setattr(chat.time, "monotonic", lambda: now[0])

    def ask(missing, save):
        for each, now[0] in zip(missing, (0.5, 1.0, 1.5), strict=False):
            save(each, each[0]["content"].upper())
            unsaved.append(asked_again(cache))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        replies(cache, ask)
    assert unsaved == ["abcd", "cd", "cd"]
    assert asked_again(cache) == "d"
    assert replies(cache, lambda missing, save: save(missing[0], "last")) == ["A", "B", "C", "last"]
