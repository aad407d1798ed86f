"""The environment makes what the policy is shown, which is prompts and search results, within their token limits."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from boundary_jax.errors import InputError
from boundary_jax.protocol import TagProtocol
from boundary_jax.tools import SEARCH_SCHEMA, Tool, function_schema
from boundary_jax.trajectory import NO_SEARCH, Author, Passage, Question, Search, Span, Tokens

if TYPE_CHECKING:  # A config may name a player, and must load without transformers.
    from boundary_jax.engines.text_tokenizer import TextTokenizer
    from boundary_jax.model.tokenizer import Tokenizer


@dataclass(frozen=True)
class Environment:
    tokenizer: Tokenizer | TextTokenizer
    protocol: TagProtocol
    prompts: Mapping[str, str]  # It holds the template of each variant.
    max_searches: int
    top_k: int
    max_prompt_tokens: int
    max_response_tokens: int  # It counts the search results too.
    max_turn_tokens: int
    max_result_tokens: int  # It limits one result block, with its tags.
    tools: Mapping[str, Tool] = field(default_factory=dict)  # These are the tools beside search.

    @cached_property
    def _functions(self) -> str:
        schemas = [function_schema(tool.name, tool.description, tool.parameters) for tool in self.tools.values()]
        return json.dumps([SEARCH_SCHEMA, *schemas]) if self.protocol.calls_functions else ""

    def prompt(self, question: Question, variant: str) -> Tokens:
        if variant not in self.prompts:
            raise InputError(f"no prompt variant is named {variant!r}; the method's prompts() must give it")
        functions = self._functions * (variant != NO_SEARCH)
        tokens = self.tokenizer.encode_prompt(self.prompts[variant], question.text, functions)
        if len(tokens) > self.max_prompt_tokens:
            raise InputError(
                f"the prompt of question {question.id} has {len(tokens)} tokens, "
                f"more than rollout.max_prompt_tokens = {self.max_prompt_tokens}"
            )
        return tokens

    def check(self, questions: Sequence[Question]) -> None:
        """Raises now any error in the prompts or limits that would otherwise stop a run part-way."""
        self.result([])
        for question in questions:
            for variant in self.prompts:
                self.prompt(question, variant)

    def result(self, passages: Sequence[Passage], query: str = "") -> Span:
        """Returns a result block. If it is too long, the longest passages are cut first, and tags never."""
        span = self._result_span(passages, query)
        if len(span.tokens) <= self.max_result_tokens:
            return span
        ends = [self.tokenizer.token_ends(passage.text)[: self.max_result_tokens] for passage in passages]
        cap = max(map(len, ends), default=0)
        while cap > 0:
            cut = [
                replace(passage, text=passage.text[: offsets[:cap][-1]]) if offsets else passage
                for passage, offsets in zip(passages, ends, strict=True)
            ]
            span = self._result_span(cut, query)
            excess = len(span.tokens) - self.max_result_tokens
            if excess <= 0:
                return replace(span, truncated=True)
            cap -= max(1, excess // len(passages))
        if not passages:
            raise InputError(f"retrieval.max_tokens = {self.max_result_tokens} cannot hold a result block")
        return replace(self.result(passages[:-1], query), truncated=True)  # The titles alone are too long.

    def tool_result(self, text: str) -> Span:
        """Returns a result block that holds this text as it is, cut to fit."""
        bare = replace(self, protocol=replace(self.protocol, passage="{text}"))
        return replace(bare.result([Passage("", text)]), author=Author.TOOL, search=None)

    def _result_span(self, passages: Sequence[Passage], query: str) -> Span:
        parts = self.protocol.result_parts(passages)
        if self.protocol.calls_functions:
            tokens = self.tokenizer.encode_function_result(parts[1])
        else:
            tokens = self.tokenizer.encode_reply(*parts)
        return Span(Author.SEARCH, "".join(parts), tokens, search=Search(query, tuple(passages)))
