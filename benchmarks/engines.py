"""Decoding beside inference engines that are built for CPUs, all with SmolLM2-135M's weights in float32.

    pip install ctranslate2 openvino-genai llama-cpp-python gguf sentencepiece  # The third builds for this processor.
    python benchmarks/engines.py --gguf=FILE

FILE is the model as llama.cpp's `convert_hf_to_gguf.py --outtype=f32` writes it. Each engine continues distinct prompts
greedily, in a process of its own. The time of a run that stops after one token is taken off, which leaves out prefill.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from absl import app, flags

GGUF = flags.DEFINE_string("gguf", None, "The model, for llama.cpp and OpenVINO.", required=True)
ENGINE = flags.DEFINE_string("engine", None, "Measure this one alone.")
CONTEXT = flags.DEFINE_integer("context", 32, "Tokens in a prompt.")
TOKENS = flags.DEFINE_integer("tokens", 32, "Tokens that are timed, for each prompt.")
REPEATS = flags.DEFINE_integer("repeats", 3, "Timed runs, after one that is not.")
MODEL, BATCHES, CORES = "HuggingFaceTB/SmolLM2-135M-Instruct", (1, 64), len(os.sched_getaffinity(0))

Generate = Callable[[list[list[int]], int], list[list[int]]]  # It adds this many tokens to each prompt.


def folder() -> Path:
    from boundary_jax.model.huggingface import find_model

    return find_model(MODEL)


def boundary_jax(batch: int) -> Generate:
    from boundary_jax import schema
    from boundary_jax.engines.engine import Request
    from boundary_jax.engines.jax_engine import JaxEngine
    from boundary_jax.model.tokenizer import Tokenizer
    from boundary_jax.runs.policy import untrained_policy

    policy, tokenizer = untrained_policy(schema.Model(dtype="float32"), folder()), Tokenizer(folder())
    tokenizer.end_tokens = frozenset()
    engine = JaxEngine(policy.spec, tokenizer, CONTEXT.value + TOKENS.value + 1, batch)
    engine.load(policy.weights, 0)

    def generate(prompts: list[list[int]], count: int) -> list[list[int]]:
        engine.reset()
        engine.submit([Request(n, tuple(p), count, (), (n,)) for n, p in enumerate(prompts)])
        done = {}
        while len(done) < len(prompts):
            done |= {reply.rollout: list(reply.tokens) for reply in engine.collect()}
        return [done[n] for n in range(len(prompts))]

    return generate


def ctranslate2(_: int) -> Generate:
    import ctranslate2
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(folder() / "tokenizer.json"))
    with tempfile.TemporaryDirectory() as scratch:
        ctranslate2.converters.TransformersConverter(str(folder())).convert(scratch, quantization="float32", force=True)
        generator = ctranslate2.Generator(scratch, compute_type="float32", intra_threads=CORES)

    def generate(prompts: list[list[int]], count: int) -> list[list[int]]:
        texts = [list(map(tokenizer.id_to_token, prompt)) for prompt in prompts]
        results = generator.generate_batch(texts, max_length=count, end_token=[], include_prompt_in_result=False)
        return [result.sequences_ids[0] for result in results]

    return generate


def openvino(_: int) -> Generate:
    import openvino
    import openvino_genai as genai

    scheduler, options = (
        genai.SchedulerConfig(),
        {"GGUF_READER": "FRONTEND", "INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f16"},
    )
    scheduler.cache_size, scheduler.max_num_batched_tokens = 1, 4096
    pipeline = genai.ContinuousBatchingPipeline(GGUF.value, scheduler, "CPU", options)

    def generate(prompts: list[list[int]], count: int) -> list[list[int]]:
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        inputs = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        results = pipeline.generate(inputs, [config] * len(prompts))
        return [result.m_generation_ids[0] for result in results]

    return generate


def llama_cpp(batch: int) -> Generate:
    """It uses the C interface, as the Python class takes one sequence at a time."""
    import llama_cpp as c

    c.set_verbose(False)
    c.llama_backend_init()
    model = c.llama_model_load_from_file(GGUF.value.encode(), c.llama_model_default_params())
    options, vocabulary = c.llama_context_default_params(), c.llama_vocab_n_tokens(c.llama_model_get_vocab(model))
    options.n_seq_max, options.n_threads, options.n_threads_batch = batch, CORES, CORES
    options.n_ctx = options.n_batch = batch * (CONTEXT.value + TOKENS.value + 1)
    context, entries = c.llama_init_from_model(model, options), c.llama_batch_init(options.n_batch, 0, 1)

    def generate(prompts: list[list[int]], count: int) -> list[list[int]]:
        c.llama_memory_clear(c.llama_get_memory(context), False)
        rows, start = [list(prompt) for prompt in prompts], 0
        for _ in range(count):
            stop = len(rows[0])
            places = [(row, position) for row in range(batch) for position in range(start, stop)]
            for n, (row, position) in enumerate(places):
                entries.token[n], entries.pos[n] = rows[row][position], position
                entries.n_seq_id[n], entries.seq_id[n][0], entries.logits[n] = 1, row, position == stop - 1
            entries.n_tokens, start = len(places), stop
            if c.llama_decode(context, entries):
                raise SystemExit("llama.cpp could not decode.")
            logits = np.ctypeslib.as_array(c.llama_get_logits(context), (batch, vocabulary))
            rows = [[*row, int(token)] for row, token in zip(rows, logits.argmax(-1), strict=True)]
        return [row[CONTEXT.value :] for row in rows]

    return generate


def measure(name: str, batch: int, generate: Generate) -> None:
    prompts, rates = np.random.default_rng(0).integers(1000, 40_000, (batch, CONTEXT.value)).tolist(), []
    generate(prompts, 2)
    for _ in range(REPEATS.value):
        seconds = []
        for count in (1, 1 + TOKENS.value):
            start, tokens = time.perf_counter(), generate(prompts, count)
            seconds.append(time.perf_counter() - start)
            assert list(map(len, tokens)) == [count] * batch
        rates.append(batch * TOKENS.value / (seconds[1] - seconds[0]))
    rate = f"{statistics.median(rates):.0f} ({min(rates):.0f}-{max(rates):.0f})"
    print(f"{name}, batch {batch}: {rate} tokens a second. The first prompt gets {tokens[0][:6]}.", flush=True)


def main(_: list[str]) -> None:
    engines = {engine.__name__: engine for engine in (boundary_jax, ctranslate2, openvino, llama_cpp)}
    if not ENGINE.value:
        sys.exit(max(subprocess.call([sys.executable, *sys.argv, f"--engine={name}"]) for name in engines))
    for batch in BATCHES:
        measure(ENGINE.value, batch, engines[ENGINE.value](batch))


if __name__ == "__main__":
    app.run(main)
