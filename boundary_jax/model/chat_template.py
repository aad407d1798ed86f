"""transformers reads a model's chat template and special tokens, and renders its chats."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from boundary_jax.digests import file_digest
from boundary_jax.errors import InputError
from boundary_jax.model.remembered import remembered

_FILES = ("*token*.json", "config.json", "chat_template.*", "additional_chat_templates/*")
_TOKEN_OPTIONS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


class ChatTemplate:
    def __init__(self, folder: Path, thinking: bool) -> None:
        self._folder, self._thinking = folder, thinking
        self._files = [(path.name, file_digest(path)) for pattern in _FILES for path in sorted(folder.glob(pattern))]
        self.end_of_turn, self.unknown, self.added_tokens = remembered(self._files, self._special_tokens)

    def apply(self, messages: Sequence[Mapping[str, object]], tools: str = "") -> str:
        """The result goes in the cache folder, so the messages must hold a placeholder and not a user's text."""
        return remembered([self._files, self._thinking, messages, tools], lambda: self._render(messages, tools))

    @cached_property
    def _loaded(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)

    def _special_tokens(self) -> tuple[int, int | None, list[dict[str, Any]]]:
        if not self._loaded.chat_template:
            raise InputError(f"the model in {self._folder} has no chat template; use an instruction-tuned model")
        added = sorted(self._loaded.added_tokens_decoder.items())
        options = [{name: getattr(token, name) for name in _TOKEN_OPTIONS} for _, token in added]
        return self._loaded.eos_token_id, self._loaded.unk_token_id, options

    def _render(self, messages: Sequence[Mapping[str, object]], tools: str) -> str:
        from jinja2 import TemplateError

        try:
            return self._loaded.apply_chat_template(
                messages,
                tools=json.loads(tools) if tools else None,
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=self._thinking,
                date_string="26 Jul 2024",  # Llama 3.2 would show today's, and a resumed run would differ.
            )
        except TemplateError as error:
            raise InputError(f"the model's chat template refuses the prompt: {error}") from error
