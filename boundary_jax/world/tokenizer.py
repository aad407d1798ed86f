"""The world's tokenizer has a token for each word, tag and punctuation mark."""

import re
from pathlib import Path

import tokenizers

from boundary_jax.prompts import QUESTION, TEMPLATES
from boundary_jax.protocol import ABSTENTION, PROTOCOLS
from boundary_jax.world.language import HISTORY, RELATIONS, UNKNOWN, Fact, question_text

_TOKEN = r"</?\w+>|\\boxed\{|\[\d+\]|DON'T|'s|\w+|\S"
_OTHER, _REPLY, _END = "<|other|>", "<|reply|>", "<|end|>"
_CHAT = "{% for message in messages %}{{ message.content }} {% endfor %}" + _REPLY


def save_tokenizer(folder: Path) -> dict[str, int]:
    """Writes the tokenizer, and returns the entries that the model's config needs for it."""
    protocol, example = PROTOCOLS["boxed"], Fact(UNKNOWN, RELATIONS[0], UNKNOWN)
    texts = [
        "<think></think><search></search>[1]",
        protocol.write_answer(ABSTENTION),
        *protocol.result_parts([]),
        *(text.replace(QUESTION, "") for name, text in TEMPLATES.items() if name.startswith("world_")),
        question_text((example,)) + example.sentence,
        *(text for relation in (*RELATIONS, HISTORY) for text in (relation.name, *relation.subjects, *relation.values)),
    ]
    words = [_OTHER, _REPLY, _END, *sorted(set(re.findall(_TOKEN, " ".join(texts))))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, _OTHER))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(_TOKEN), "removed", invert=True)
    backend.decoder = tokenizers.decoders.WordPiece()  # It joins words with spaces, and punctuation without.
    backend.add_special_tokens([_OTHER, _REPLY, _END])
    from transformers import PreTrainedTokenizerFast

    PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token=_OTHER, eos_token=_END, chat_template=_CHAT
    ).save_pretrained(folder)
    return {"vocab_size": len(words), "eos_token_id": words.index(_END)}
