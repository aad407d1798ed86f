"""Steps of TRL's GRPOTrainer, with the episode in its `rollout_func`. compare.py starts this."""

import json
import sys
import tempfile

import datasets
import peft
import torch
import transformers
import trl

from workload import LockStep, Stopwatch, Workload, closing_tags, loss_mask

# The fastest found here; docs/performance.md lists what was tried.
SETTINGS = {"micro_batch": 4, "generate_batch": 64, "attention": "sdpa", "cache": None, "merge": True}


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

    def rollout(_: list, trainer: trl.GRPOTrainer) -> dict:
        if rank and settings["merge"]:  # As TRL does for vLLM.
            trainer.model.merge_adapter()
        with torch.no_grad():
            rollouts, rewards = work.sample(LockStep(generate, work.env.tokenizer, work.rollouts), watch.step)
        if rank and settings["merge"]:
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
