"""A writer follows one brief on many pieces of material. Its replies are saved, so a rerun asks nothing twice."""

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
_CONTEXT, _LOCAL_TOKENS, _CONCURRENCY = 2048, 80, 16

type Writer = Callable[[Brief, Sequence[Material]], list[str]]


def remote_writer(url: str, model: str, saved: Path) -> Writer:
    endpoint = ChatEndpoint("writer", url, KEY_VARIABLE)
    settings = {"model": model, "temperature": 0, "max_tokens": _REMOTE_TOKENS}
    return lambda brief, materials: endpoint.replies(list(map(brief.chat, materials)), settings, saved)


def local_writer(name: str, saved: Path) -> Writer:
    keep_compiled_programs()
    tokenizer, policy = Tokenizer(folder := find_model(name), thinking=False), untrained_policy(schema.Model(), folder)
    engine, weights = JaxEngine(policy.spec, tokenizer, _CONTEXT, _CONCURRENCY), identity.weights_digest(folder)
    engine.load(policy.weights, 0)

    def ask(chats: Sequence[Messages], save: Callable[[Messages, str], None]) -> None:
        waiting, running = list(enumerate(chats))[::-1], 0
        while waiting or running:
            while waiting and running < _CONCURRENCY:
                number, chat = waiting.pop()
                tokens = tokenizer.encode_chat(chat[:-1], chat[-1]["content"])
                if len(tokens) + _LOCAL_TOKENS > _CONTEXT:
                    save(chats[number], "")  # The passage then gives no question.
                else:
                    engine.submit([Request(number, tokens, _LOCAL_TOKENS, (), (number,))])
                    running += 1
            for reply in engine.collect():
                if isinstance(reply, Failure):
                    raise reply.error
                running -= 1
                save(
                    chats[reply.rollout],
                    tokenizer.decode(reply.tokens[: -1 if reply.finish is Finish.END_OF_TURN else None]),
                )

    return lambda brief, materials: cached_replies(
        list(map(brief.chat, materials)), lambda chat: [weights, chat], ask, saved
    )
