"""The commands of one node, from the flags of node.sh and the config. A dry run prints the very same ones."""

import argparse
import hashlib
import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

from absl import flags

from boundary_jax.cli.arguments import define_config_flag, parse_flags, parse_settings, split_overrides
from boundary_jax.engines.layouts import JAX_ENGINE_SHARE, SPARE_TOKENS
from boundary_jax.errors import InputError
from boundary_jax.retrieval.retriever import EXACT_VARIABLE
from boundary_jax.runs.folder import RunFolder
from boundary_jax.runs.wiki18 import or_wiki18
from boundary_jax.urls import QUERY_VARIABLE, hide_keys, is_hidden

from gpus import Layout, lay_out, visible_gpus
from processes import Command

LOOPBACK = "127.0.0.1"
_ROLLOUTS_PER_SERVER = 256  # The config's default suits the JAX engine, which reserves their whole cache.
_PREFILL_TOKENS = 4096  # SGLang's activations grow with this, and must fit in what neither share takes.
_SERVED = ("index", "corpus", "encoder")
_ON_CPU = {"JAX_PLATFORMS": "cpu"}


class Commands:
    def __init__(self, options: argparse.Namespace, arguments: Sequence[str]) -> None:
        self._options, self._program = options, f"{options.venv}/bin/boundary-jax"
        self.run, self.several = RunFolder(options.workdir), len(options.hosts) > 1
        self.logs = self.run.path / "launch"
        self.retriever_port, self.coordinator_port = options.port, options.port + 1
        self.layout = self._lay_out()
        self.server_ports = [options.port + 2 + number for number in range(len(self.layout.servers))]
        # Only process 0 talks to servers, so those of its own node stay on loopback.
        self.servers = [(host, port) for host in [LOOPBACK, *options.hosts[1:]] for port in self.server_ports]

        values = flags.FlagValues()
        define_config_flag(values)
        own, self._overrides = split_overrides(values, arguments)
        parse_flags(values, own)
        if any(_field(override) == "rollout.urls" for override in self._overrides):
            raise InputError("this script starts its own servers; to use yours, run boundary-jax train itself")
        self._config_flag = f"--config={values.config}"
        urls = [f"--config.rollout.urls=http://{host}:{port}" for host, port in self.servers]
        self._overrides = [*_with(self._overrides, {"rollout.engine": options.engine}), *urls]
        self.settings = parse_settings(values, [*own, *self._overrides])
        self._retrieval = or_wiki18(self.settings.retrieval)
        if "?" in (url := self._retrieval.url or "") and not is_hidden(url):
            os.environ[QUERY_VARIABLE] = url.partition("?")[2]  # Anyone could read it in a child's arguments.
            self._overrides = _with(self._overrides, {"retrieval.url": hide_keys(url)})
        # BM25 over a bare corpus needs no GPU and no time to load, so it stays in the trainer.
        self._serves = bool(self._retrieval.index) and not self._retrieval.url
        self.weights = self._weights_folder() if self.servers else None
        self.dtype: str = self.settings.model.dtype
        if self.dtype == "auto" and self.servers:
            self.dtype = "bfloat16" if options.device == "gpu" else _cpu_dtype()

    def _lay_out(self) -> Layout:
        options, has_servers = self._options, self._options.engine == "sglang"
        if self.several and not has_servers:
            raise InputError("several nodes need the SGLang engine")
        if options.device != "gpu" or options.setup:  # A login node's GPUs say nothing of the job's.
            return Layout([], [[]] if has_servers else [], 0, 0)
        if not has_servers:
            return Layout(visible_gpus(), [], options.trainer_share or JAX_ENGINE_SHARE, 0)
        return lay_out(visible_gpus(), options.layout, options.server_tp, options.trainer_share, options.server_share)

    def _weights_folder(self) -> Path:
        """Several nodes must agree on its name, and a job that starts again must find what a killed one left."""
        parent = self.settings.rollout.weights_folder or "/dev/shm"
        name = hashlib.sha256(bytes(self.run.path)).hexdigest()[:16] if self.several else secrets.token_hex(8)
        return Path(parent).expanduser().resolve() / f"boundary-jax-{name}"

    def prepare(self, output: Path) -> Command:
        overrides = _with(self._overrides, self._retrieval_fields()) if self._options.node else self._overrides
        arguments = [self._program, "prepare", self._config_flag, *overrides, f"--output={output}"]
        # It runs on the CPU, but an index that is bound for the servers' GPUs needs no IVF copy.
        on_gpus = self._options.device == "gpu" and self._options.engine == "sglang"
        return Command(arguments, _ON_CPU | ({EXACT_VARIABLE: "1"} if on_gpus else {}))

    def retriever(self) -> Command | None:
        """The encoder runs on the CPU. The index goes on the servers' GPUs, and counts against their share."""
        if not self._serves or self._options.node:
            return None
        given = [f"--{name}={value}" for name in _SERVED if (value := getattr(self._retrieval, name))]
        gpus = [gpu for server in self.layout.servers for gpu in server]
        arguments = [self._program, "serve", *given, f"--port={self.retriever_port}", "--gpu" if gpus else "--nogpu"]
        return Command(arguments, _ON_CPU | _seeing(gpus))

    def server(self, number: int, model: str, fraction: float) -> Command:
        options, gpus = self._options, self.layout.servers[number]
        arguments = [str(Path(__file__).with_name("sglang_server.sh")), options.sglang_venv, options.device, model]
        arguments += [str(self.server_ports[number]), f"--dtype={self.dtype}", "--log-level-http=warning"]
        arguments += [f"--context-length={self.settings.rollout.context_tokens + SPARE_TOKENS}"]
        if gpus:
            arguments += [f"--tp-size={len(gpus)}", f"--mem-fraction-static={fraction}"]
            arguments += [f"--chunked-prefill-size={_PREFILL_TOKENS}"]
        if options.node:
            arguments += ["--host=0.0.0.0"]
        # The spare tokens are never used, so they may lie beyond the model's own context.
        environment = _seeing(gpus) | {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}
        return Command([*arguments, *options.server_flag], environment)

    def trainer(self) -> Command:
        options = self._options
        fields = self._retrieval_fields() | ({"rollout.weights_folder": self.weights} if self.weights else {})
        if self.layout.trainer and self.servers and "rollout.concurrency" not in map(_field, self._overrides):
            fields["rollout.concurrency"] = max(self.settings.rollout.concurrency, _ROLLOUTS_PER_SERVER)
        command = ["eval", f"--output={self.run.path}/test.json", *options.eval_flag] if options.eval else ["train"]
        arguments = [self._program, *command, self._config_flag, f"--workdir={self.run.path}"]
        arguments += _with(self._overrides, fields)
        # Named, so that JAX fails where it would have fallen back to the CPU.
        environment = {"JAX_PLATFORMS": {"gpu": "cuda,cpu", "tpu": "tpu,cpu", "cpu": "cpu"}[options.device]}
        if gpus := self.layout.trainer:
            environment |= _seeing(gpus) | {"XLA_PYTHON_CLIENT_MEM_FRACTION": str(self.layout.trainer_share)}
            environment |= {} if self.several else {"NCCL_SOCKET_IFNAME": "lo"}
        if self.several:
            arguments += [f"--coordinator={options.hosts[0]}:{self.coordinator_port}"]
            arguments += [f"--processes={len(options.hosts)}", f"--process={options.node}"]
        return Command(arguments, environment)

    def _retrieval_fields(self) -> dict[str, object]:
        url = {"retrieval.url": f"http://{LOOPBACK}:{self.retriever_port}/retrieve"}
        return {**{f"retrieval.{name}": None for name in _SERVED}, **url} if self._serves else {}


def _field(override: str) -> str:
    return override.partition("=")[0].partition("config.")[2]


def _with(overrides: Sequence[str], fields: Mapping[str, object]) -> list[str]:
    kept = [override for override in overrides if _field(override) not in fields]
    return [*kept, *(f"--config.{field}={value}" for field, value in fields.items())]


def _seeing(gpus: Sequence[str]) -> dict[str, str]:
    """In the order of nvidia-smi, by which their memory is measured."""
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}


def _cpu_dtype() -> str:
    import jax

    from boundary_jax.model.weights import resolve_dtype

    jax.config.update("jax_platforms", "cpu")
    return resolve_dtype("auto")
