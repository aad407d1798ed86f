"""The tokenizer turns text into ids in such a way that a user's text can never become a control token."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path

import tokenizers

from boundary_jax.errors import InputError
from boundary_jax.model.chat_template import ChatTemplate
from boundary_jax.prompts import QUESTION, chat_messages
from boundary_jax.protocol import write_function_call
from boundary_jax.trajectory import Tokens

_CACHED = 2048


class Tokenizer:
    def __init__(self, folder: Path, thinking: bool = True) -> None:
        if not (folder / "tokenizer.json").is_file():
            raise InputError(f"the model in {folder} has no tokenizer.json")
        self._chat = ChatTemplate(folder, thinking)
        self._render = cache(lambda template, tools="": self._around_question(chat_messages(template), tools))
        # transformers rebuilds the pipeline from its own class, and can drop a step that the file has.
        self._full = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        # tokenizer_config.json may add more tokens.
        self._full.add_tokens([tokenizers.AddedToken(**options) for options in self._chat.added_tokens])
        self._full.no_truncation()
        self._full.no_padding()
        # A group's rollouts share their prompt, and often their turns and results.
        self._decode = lru_cache(_CACHED)(partial(self._full.decode, skip_special_tokens=False))
        self._encode = lru_cache(_CACHED)(lambda text: tuple(self._full.encode(text, add_special_tokens=False).ids))
        # This has the same vocabulary but no added tokens. `split_special_tokens` would miss those that are
        # not marked special, such as Qwen3's <think>.
        self._plain = tokenizers.Tokenizer(self._full.model)
        self._plain.normalizer = self._full.normalizer
        self._plain.pre_tokenizer = self._full.pre_tokenizer
        added = [re.escape(token.content) for token in self._full.get_added_tokens_decoder().values()]
        self._added = re.compile("|".join(added) or r"(?!)")
        self.size: int = self._full.get_vocab_size()
        self.end_of_turn: int = self._chat.end_of_turn
        self.end_tokens = frozenset({self.end_of_turn, *_generation_end_tokens(folder)})
        # Some templates begin the reply: with an open think block, or an empty one if thinking is off.
        self.reply_opening = "".join(self._render(QUESTION)[1].partition("<think>")[1:])

    def encode(self, text: str) -> Tokens:
        """Encodes trusted text, in which the text of an added token becomes that token."""
        return self._encode(text)

    def is_plain(self, text: str) -> bool:
        return not self._added.search(text)

    def encode_around(self, before: str, untrusted: str, after: str) -> Tokens:
        """Encodes `before + untrusted + after`, with the middle always as plain text."""
        if self.is_plain(untrusted):
            return self.encode(before + untrusted + after)
        middle = self._plain.encode(untrusted, add_special_tokens=False).ids
        return (*self.encode(before), *middle, *self.encode(after))

    def encode_prompt(self, template: str, question: str, tools: str = "") -> Tokens:
        """`tools` is the JSON of the functions that the chat template is to offer."""
        before, after = self._render(template, tools)
        return self.encode_around(before, question, after)

    def encode_chat(self, earlier: Sequence[Mapping[str, object]], untrusted: str) -> Tokens:
        """Encodes trusted messages, and then one from the user."""
        before, after = self._around_question([*earlier, {"role": "user", "content": QUESTION}])
        return self.encode_around(before, untrusted, after)

    def encode_reply(self, before: str, untrusted: str, after: str) -> Tokens:
        """Encodes what the environment inserts between two turns of tags."""
        return self.encode_around(before, untrusted, after)

    def encode_function_result(self, untrusted: str) -> Tokens:
        """Encodes all that the chat template puts between a function call and the policy's next turn."""
        before, after = self._around_function_result
        return self.encode_around(before, untrusted, after)

    @cached_property
    def _around_function_result(self) -> tuple[str, str]:
        call = {"type": "function", "function": {"name": "f", "arguments": {}}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        chat = self._chat.apply([{"role": "user", "content": "?"}, calling, {"role": "tool", "content": QUESTION}])
        _, called, rest = chat.rpartition(write_function_call("f", {}))
        before, shown, after = rest.partition(QUESTION)
        if not (called and shown):
            raise InputError(
                "prompt.protocol=tools needs a chat template that writes calls as JSON in <tool_call> tags, "
                "as Qwen2.5's and Qwen3's do; use the boxed or the plain protocol"
            )
        return before, after

    def token_ends(self, untrusted: str) -> list[int]:
        """Returns the character offset at which each token of plain text ends."""
        return [end for _, end in self._plain.encode(untrusted, add_special_tokens=False).offsets]

    def decode(self, tokens: Sequence[int]) -> str:
        """Ids that the tokenizer does not have give no text."""
        return self._decode(tuple(tokens))

    def count_unknown(self, tokens: Sequence[int]) -> int:
        """Counts the ids that the tokenizer lacks. Qwen can sample them, since its output layer is wider."""
        return list(map(self._full.id_to_token, tokens)).count(None)

    def unknown_words(self, untrusted: str) -> list[str]:
        """Returns the words that become the unknown token. Only a tokenizer of whole words has any."""
        encoding = self._plain.encode(untrusted, add_special_tokens=False)
        pairs = zip(encoding.ids, encoding.offsets, strict=True)
        return [untrusted[start:end] for token, (start, end) in pairs if token == self._chat.unknown]

    def _around_question(self, messages: Sequence[Mapping[str, object]], tools: str = "") -> tuple[str, str]:
        """Returns the rendered chat before and after the question."""
        chat = self._chat.apply(messages, tools)
        if chat.count(QUESTION) != 1:
            raise InputError("the model's chat template does not show the question exactly once")
        before, _, after = chat.partition(QUESTION)
        return before, after


def _generation_end_tokens(folder: Path) -> list[int]:
    path = folder / "generation_config.json"
    ends = json.loads(path.read_text()).get("eos_token_id") if path.is_file() else None
    return [ends] if isinstance(ends, int) else ends or []
