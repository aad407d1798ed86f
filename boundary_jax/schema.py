"""This module declares every config field with its default and its rules. docs/configuration.md explains them."""

from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from boundary_jax.data.sources import Use
from boundary_jax.engines.engine import GREEDY, Sampling
from boundary_jax.rewards.counterfactual import Counterfactual
from boundary_jax.rules import Count, Positive, Range, Rule, Share, marks_by_path
from boundary_jax.training.settings import LossSettings, OptimizerSettings

START = "start"  # As `frozen.model`, it names the run's own model before RL.
_Devices = Annotated[int, Range("-1 or above 0", lambda x: x == -1 or x > 0)]


@dataclass(frozen=True)
class Model:
    name: Annotated[str | None, Rule.WEIGHTS] = None
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    remat: Annotated[bool | None, Rule.RESUMABLE] = None
    fused_attention: Annotated[bool, Rule.RESUMABLE] = True
    lora_rank: Annotated[int, Rule.WEIGHTS, Rule.EVALUATED] = 0
    lora_scale: Annotated[float, Rule.WEIGHTS, Rule.EVALUATED] = 1.0


@dataclass(frozen=True)
class Data:
    train: Annotated[tuple[str, ...], "train"] = ()
    eval: Annotated[tuple[str, ...], "validation"] = ()
    test: Annotated[tuple[str, ...], "test"] = ()
    questions_per_step: Count = 64


@dataclass(frozen=True)
class Prompt:
    protocol: Literal["boxed", "plain", "tools"] = "boxed"
    search: str = "boxed"
    no_search: str = "boxed_no_search"
    thinking: bool = True
    # Unset, these four are the protocol's own.
    result: str | None = None
    passage: str | None = None
    hint: str | None = None
    abstentions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Retrieval:
    corpus: Annotated[str | None, Rule.RETRIEVER] = None
    index: Annotated[str | None, Rule.RETRIEVER] = None
    encoder: Annotated[str | None, Rule.RETRIEVER] = None
    url: Annotated[str | None, Rule.RETRIEVER] = None
    tool: Annotated[str | None, Rule.RETRIEVER, Rule.CODE] = None
    top_k: Annotated[Count, Rule.EXPORTED] = 3
    max_tokens: Annotated[Count, Rule.EXPORTED] = 1024

    @property
    def is_set(self) -> bool:
        return bool(self.corpus or self.index or self.url or self.tool)


@dataclass(frozen=True)
class World:
    seed: int | None = None


@dataclass(frozen=True)
class Rollout:
    engine: Annotated[Literal["jax", "sglang", "openai"], Rule.RESUMABLE, Rule.EVALUATED, Rule.SERVERS] = "jax"
    temperature: Positive = 1.0
    max_searches: Annotated[int, Rule.EXPORTED] = 3
    max_prompt_tokens: Annotated[Count, Rule.EXPORTED] = 1536
    max_response_tokens: Annotated[Count, Rule.EXPORTED] = 8192
    max_turn_tokens: Annotated[Count | None, Rule.EXPORTED] = None
    concurrency: Annotated[Count, Rule.RESUMABLE] = 32
    cache_dtype: Annotated[Literal["bfloat16", "float32"], Rule.EVALUATED] = "bfloat16"
    urls: Annotated[tuple[str, ...], Rule.RESUMABLE, Rule.SERVERS] = ()
    prefill: Annotated[bool, Rule.RESUMABLE, Rule.EVALUATED, Rule.SERVERS] = False
    weights_folder: Annotated[str | None, Rule.RESUMABLE, Rule.SERVERS] = None
    server_wait: Annotated[float, Rule.RESUMABLE] = 900.0
    max_logprob_gap: Annotated[float, Rule.RESUMABLE] = 0.3
    overlap: Annotated[bool, Rule.SERVERS] = False

    @property
    def context_tokens(self) -> int:
        return self.max_prompt_tokens + self.max_response_tokens


@dataclass(frozen=True)
class Frozen:
    model: str | None = None


@dataclass(frozen=True)
class Dapo:
    rounds: Count = 1
    overlong_share: Share = 0.0


@dataclass(frozen=True)
class Batching:
    questions_per_update: Count | None = None
    row_tokens: Annotated[Count | None, Rule.RESUMABLE] = None
    rows_per_device: Annotated[Count, Rule.RESUMABLE] = 1
    head_chunk: Annotated[Count, Rule.RESUMABLE] = 256


@dataclass(frozen=True)
class MeshShape:
    data: _Devices = 1
    fsdp: _Devices = -1
    tensor: _Devices = 1


@dataclass(frozen=True)
class WarmStart:
    demonstrations: int = 0
    batch_tokens: Count = 640
    learning_rate: float = 1e-3
    seed: int = 0


@dataclass(frozen=True)
class Validation:
    every: Count = 20  # It may change on resume if the method reads no validation score.
    held_out: Count = 300


@dataclass(frozen=True)
class Checkpoint:
    every: Count = 20
    keep: Count = 2
    keep_rollouts: Count = 1000


@dataclass(frozen=True)
class Wandb:
    project: str | None = None


@dataclass(frozen=True)
class Schema:
    """A config also has a `method` section, which holds `path` and the fields of that class."""

    seed: Annotated[int, Rule.EVALUATED] = 0
    steps: Annotated[int, Rule.RESUMABLE] = 100
    token_budget: Annotated[Count | None, Rule.RESUMABLE] = None
    model: Model = Model()
    data: Data = Data()
    prompt: Annotated[Prompt, Rule.EXPORTED] = Prompt()
    retrieval: Retrieval = Retrieval()
    world: World = World()
    rollout: Rollout = Rollout()
    frozen: Frozen = Frozen()
    dapo: Dapo = Dapo()
    loss: LossSettings = LossSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    batching: Batching = Batching()
    mesh: Annotated[MeshShape, Rule.RESUMABLE] = MeshShape()
    warm_start: WarmStart = WarmStart()
    validation: Validation = Validation()
    eval: Annotated[Sampling, Rule.RESUMABLE, Rule.EVALUATED] = GREEDY
    checkpoint: Annotated[Checkpoint, Rule.RESUMABLE] = Checkpoint()
    wandb: Annotated[Wandb, Rule.RESUMABLE] = Wandb()


FIELDS = marks_by_path(Schema) | {"method.path": (str, Rule.CODE)}
QUESTION_FIELDS: dict[str, Use] = {path: use for path in FIELDS for use in get_args(Use) if use in FIELDS[path]}
# An export with a critic carries these too.
CRITIC_FIELDS = [path for path, marks in marks_by_path(Counterfactual, "method.").items() if Rule.EXPORTED in marks]


def fields_with(*rules: Rule) -> list[str]:
    """Returns the paths of the fields that have any of these rules."""
    return [path for path, marks in FIELDS.items() if any(rule in marks for rule in rules)]
