"""Real but tiny models, tokenizers and data."""

import itertools
import json
from dataclasses import replace

import pytest
import tokenizers
import transformers

from boundary_jax.model.tokenizer import Tokenizer
from boundary_jax.prompts import TEMPLATES
from boundary_jax.protocol import PROTOCOLS
from boundary_jax.rollout.environment import Environment
from boundary_jax.training.optimizer import adamw
from boundary_jax.training.settings import OptimizerSettings

VOCAB_SIZE = 640  # Wider than the tokenizer, as in Qwen.
COLOURS = ("red", "green", "blue")
FACTS = [
    (f"{size} {animal}", COLOURS[index % 3])
    for index, (size, animal) in enumerate(
        itertools.product(("big", "small", "old", "young", "wild"), ("cat", "dog", "fox", "owl", "hen"))
    )
]

CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Like Qwen3's: earlier turns lose their reasoning, an empty block is inserted when thinking is off, and it has tools.
THINKING_CHAT = (
    "{% if tools %}<|im_start|>system\n{{ tools | map(attribute='function.name') | join(' ') }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    "{% for call in m.tool_calls %}{{ '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


def save_tokenizer(folder, kind):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    texts = [text for name, text in TEMPLATES.items() if name.startswith("brief")]
    texts += [f"what colour is the {thing} The {thing} is {colour}." for thing, colour in FACTS]
    texts += [
        "system\nuser\nassistant\n<search>what</search> <result>\n[1] a: b\n</result>. <information>",
        "Search.Found.Known.Missing. Stop Retry <think>think</think><answer>\\boxed{ I DON'T KNOW }</answer>",
    ]
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    if kind == "qwen3":
        backend.add_tokens(["<think>", "</think>"])
    chat = THINKING_CHAT if kind == "qwen3" else CHAT
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=chat
    ).save_pretrained(folder)


def save_model(folder, kind, noise=0.2, shard_size="1GB", **settings):
    """Biases and norm weights are randomised too, or misplacing them would go unseen."""
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "eos_token_id": None,
        "bos_token_id": None,
        **({"head_dim": 16} if kind.startswith("qwen3") else {}),
        **({"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24} if kind == "qwen3_moe" else {}),
    }
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(sizes | settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += noise * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder, kind)
    return folder


def torch_model(folder):
    torch = pytest.importorskip("torch")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def torch_logprobs(model, tokens, temperature=1.0):
    """[T, V]: the distribution of the token after each of `tokens`."""
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        return (model(torch.tensor([list(tokens)])).logits[0] / temperature).log_softmax(-1).numpy()


def environment(folder, protocol="boxed", thinking=True, **limits):
    env = Environment(
        tokenizer=Tokenizer(folder, thinking),
        protocol=PROTOCOLS[protocol],
        prompts={"search": TEMPLATES[f"brief_{protocol}"], "no_search": TEMPLATES[f"brief_{protocol}_no_search"]},
        max_searches=2,
        top_k=1,
        max_prompt_tokens=128,
        max_response_tokens=512,
        max_turn_tokens=256,
        max_result_tokens=128,
    )
    return replace(env, **limits)


def optimizer(learning_rate):
    return adamw(OptimizerSettings(), lambda _: learning_rate)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def save_project(folder):
    save_model(folder / "model", "qwen3", noise=0.0, tie_word_embeddings=True)
    questions = [
        {"id": f"q{index}", "question": f"what colour is the {thing}", "golden_answers": [colour]}
        for index, (thing, colour) in enumerate(FACTS)
    ]
    write_jsonl(folder / "questions.jsonl", questions)
    passages = [{"contents": f'"{thing}"\nThe {thing} is {colour}.'} for thing, colour in FACTS]
    write_jsonl(folder / "corpus.jsonl", passages)
    (folder / "tiny.py").write_text(f"""
from boundary_jax.config import load_config

def get_config(method="bapo"):
    config = load_config(method + ":small")
    config.steps = 4
    config.model.update(name={str(folder / "model")!r}, lora_rank=0, dtype="float32")
    config.data.update(train=({str(folder / "questions.jsonl")!r},), questions_per_step=5)
    config.retrieval.corpus = {str(folder / "corpus.jsonl")!r}
    config.rollout.update(max_prompt_tokens=64, max_response_tokens=128, max_turn_tokens=32, concurrency=16)
    config.optimizer.learning_rate = 3e-4
    config.warm_start.update(demonstrations=800, batch_tokens=96, learning_rate=5e-3)
    config.mesh.fsdp = 1
    config.batching.head_chunk = 64
    config.checkpoint.every = 1
    return config
""")
    return folder
