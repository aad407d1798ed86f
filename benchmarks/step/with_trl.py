"""Steps of TRL's GRPOTrainer, with the episode in its `rollout_func`. compare.py starts this.

With the setting `"openvino": "PATH/convert_hf_to_gguf.py"`, llama.cpp's script, it samples with OpenVINO GenAI.
"""

import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence

import datasets
import numpy as np
import peft
import torch
import transformers
import trl

from boundary_jax.engines.engine import Request

from workload import Generate, LockStep, Stopwatch, Workload, closing_tags, loss_mask

# The fastest found here; docs/performance.md lists what was tried.
SETTINGS = {"micro_batch": 4, "generate_batch": 64, "attention": "sdpa", "cache": None, "merge": True}


def openvino_sampler(converter: str, work: Workload) -> Generate:
    """Samples with OpenVINO GenAI, and its prefix cache. It is never sent new weights, which favours the peer."""
    import openvino
    import openvino_genai as genai

    scheduler, seeds = genai.SchedulerConfig(), itertools.count()
    scheduler.cache_size, scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = 2, 4096, True
    options = {"GGUF_READER": "FRONTEND", "INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f16"}
    with tempfile.TemporaryDirectory() as scratch:
        gguf = f"{scratch}/model.gguf"
        subprocess.run([sys.executable, converter, work.model, "--outtype=f32", f"--outfile={gguf}"], check=True)
        pipeline = genai.ContinuousBatchingPipeline(gguf, scheduler, "CPU", options)

    def settings(request: Request) -> genai.GenerationConfig:
        ends = set(work.env.tokenizer.end_tokens)
        return genai.GenerationConfig(
            max_new_tokens=request.max_new_tokens,
            do_sample=True,
            rng_seed=next(seeds),
            ignore_eos=not ends,
            stop_token_ids=ends,
            stop_strings=set(request.stop),
            include_stop_str_in_output=True,
        )

    def generate(requests: Sequence[Request]) -> list[list[int]]:
        inputs = [openvino.Tensor(np.array([request.tokens], np.int64)) for request in requests]
        return [result.m_generation_ids[0] for result in pipeline.generate(inputs, list(map(settings, requests)))]

    return generate


def main(name: str, run: str, base_model: str, dtype: str, changes: str = "{}") -> None:
    watch, work, settings = Stopwatch(), Workload(name, run, base_model), SETTINGS | json.loads(changes)
    config, tokenizer = work.config, transformers.AutoTokenizer.from_pretrained(work.model)
    rank = config.model.lora_rank
    model = transformers.AutoModelForCausalLM.from_pretrained(
        work.model, dtype=dtype if rank else "float32", attn_implementation=settings["attention"]
    )
    tags = torch.from_numpy(closing_tags(work.env.tokenizer, model.config.vocab_size))
    computed = []

    def closed(ids: torch.Tensor, _: object) -> torch.Tensor:
        return tags[0, ids[:, -3]] & tags[1, ids[:, -2]] & tags[2, ids[:, -1]]

    def generate(requests):
        found = {}
        ordered = sorted(requests, key=lambda request: len(request.tokens))
        for first in range(0, len(ordered), settings["generate_batch"]):
            part = ordered[first : first + settings["generate_batch"]]
            inputs = tokenizer.pad(
                {"input_ids": [list(r.tokens) for r in part]}, padding_side="left", return_tensors="pt"
            )
            output = model.generate(
                **inputs,
                max_new_tokens=max(request.max_new_tokens for request in part),
                do_sample=True,
                top_k=0,
                use_cache=True,
                cache_implementation=settings["cache"],
                eos_token_id=sorted(work.env.tokenizer.end_tokens) or model.config.vocab_size,
                stopping_criteria=[closed] if part[0].stop else [],
            )
            found |= zip((r.rollout for r in part), output[:, inputs.input_ids.shape[1] :].tolist(), strict=True)
        return [found[request.rollout] for request in requests]

    converter = settings.get("openvino")
    sampler, merges = (
        (openvino_sampler(converter, work), False) if converter else (generate, rank and settings["merge"])
    )

    def rollout(_: list, trainer: trl.GRPOTrainer) -> dict:
        if merges:  # As TRL does for vLLM.
            trainer.model.merge_adapter()
        with torch.no_grad():
            rollouts, rewards = work.sample(LockStep(sampler, work.env.tokenizer, work.rollouts), watch.step)
        if merges:
            trainer.model.unmerge_adapter()
        watch.sampled(rollouts, rewards)
        return {
            "prompt_ids": [list(rollout.prompt) for rollout in rollouts],
            "completion_ids": [list(rollout.response) for rollout in rollouts],
            "env_mask": list(map(loss_mask, rollouts)),
            "logprobs": None,
            "score": rewards,
        }

    class Trainer(trl.GRPOTrainer):
        def _compute_loss(self, model, inputs):
            computed.append(inputs["prompt_ids"].numel() + inputs["completion_ids"].numel())
            return super()._compute_loss(model, inputs)

    class OnDemand(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            computed.clear()
            watch.wait()

        def on_step_end(self, *_, **__):
            watch.report(sum(computed))

    arguments = trl.GRPOConfig(
        tempfile.mkdtemp(),
        use_cpu=True,
        bf16=dtype == "bfloat16",
        gradient_checkpointing=False,
        per_device_train_batch_size=settings["micro_batch"],
        gradient_accumulation_steps=work.rollouts // settings["micro_batch"],
        num_generations=work.group_size,
        max_completion_length=config.rollout.max_response_tokens,
        loss_type="dapo",  # The mean over the batch's tokens.
        beta=config.loss.kl,
        use_bias_correction_kl=False,
        epsilon=config.loss.clip_low,
        learning_rate=config.optimizer.learning_rate,
        lr_scheduler_type="constant",
        weight_decay=config.optimizer.weight_decay,
        max_steps=1000,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    Trainer(
        model,
        reward_funcs=lambda score, **_: score,
        args=arguments,
        train_dataset=datasets.Dataset.from_dict({"prompt": ["The rollouts have their own."] * 1000}),
        processing_class=tokenizer,
        callbacks=[OnDemand()],
        peft_config=lora if rank else None,
        rollout_func=rollout,
    ).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
