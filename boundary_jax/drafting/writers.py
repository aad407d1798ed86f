"""A writer follows one brief on many pieces of material. Its replies are saved, so a rerun asks nothing twice."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from boundary_jax import schema
from boundary_jax.chat import ChatEndpoint, Messages, cached_replies
from boundary_jax.drafting.briefs import Brief, Material
from boundary_jax.engines.engine import Failure, Finish, Request
from boundary_jax.engines.jax_engine import JaxEngine
from boundary_jax.model.huggingface import find_model
from boundary_jax.model.tokenizer import Tokenizer
from boundary_jax.runs import identity
from boundary_jax.runs.assembly import keep_compiled_programs
from boundary_jax.runs.policy import untrained_policy

KEY_VARIABLE = "WRITER_API_KEY"
_REMOTE_TOKENS = 2048  # A model may reason before it replies.
_CONTEXT, _LOCAL_TOKENS, _CONCURRENCY, _CACHE_TOKENS = 2048, 80, 64, 16384

type Writer = Callable[[Brief, Sequence[Material]], list[str]]


def remote_writer(url: str, model: str, saved: Path) -> Writer:
    endpoint = ChatEndpoint("writer", url, KEY_VARIABLE)
    settings = {"model": model, "temperature": 0, "max_tokens": _REMOTE_TOKENS}
    return lambda brief, materials: endpoint.replies(list(map(brief.chat, materials)), settings, saved)


def local_writer(name: str, saved: Path) -> Writer:
    keep_compiled_programs()
    tokenizer, policy = Tokenizer(folder := find_model(name), thinking=False), untrained_policy(schema.Model(), folder)
    engine = JaxEngine(policy.spec, tokenizer, _CONTEXT, _CONCURRENCY, cache_tokens=_CACHE_TOKENS)
    weights = identity.weights_digest(folder)
    engine.load(policy.weights, 0)

    def ask(chats: Sequence[Messages], save: Callable[[Messages, str], None]) -> None:
        prompts = [tokenizer.encode_chat(chat[:-1], chat[-1]["content"]) for chat in chats]
        # The cache holds the brief once, so short passages run 64 at a time, and long ones as many as fit.
        shared = sum(1 for _ in itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*prompts, strict=False)))
        waiting, running = list(enumerate(prompts))[::-1], dict[int, int]()
        while waiting or running:
            while waiting and len(running) < _CONCURRENCY and sum(running.values()) + _CONTEXT <= _CACHE_TOKENS:
                number, tokens = waiting.pop()
                if len(tokens) + _LOCAL_TOKENS > _CONTEXT:
                    save(chats[number], "")  # The passage then gives no question.
                else:
                    engine.submit([Request(number, tokens, _LOCAL_TOKENS, (), (number,))])
                    running[number] = len(tokens) - shared + _LOCAL_TOKENS
            for reply in engine.collect():
                if isinstance(reply, Failure):
                    raise reply.error
                del running[reply.rollout]
                save(
                    chats[reply.rollout],
                    tokenizer.decode(reply.tokens[: -1 if reply.finish is Finish.END_OF_TURN else None]),
                )

    return lambda brief, materials: cached_replies(
        list(map(brief.chat, materials)), lambda chat: [weights, chat], ask, saved
    )
