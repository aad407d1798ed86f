"""This is the client of one SGLang server. It calls its HTTP routes, and keeps the trainer's weights on it."""

import logging
import threading
from typing import Any

import numpy as np

from boundary_jax.engines.layouts import SPARE_TOKENS
from boundary_jax.engines.snapshots import Snapshot
from boundary_jax.errors import InputError, Refused, ServiceError, Unavailable
from boundary_jax.model.huggingface import declared_architecture, find_model, stored_shapes
from boundary_jax.services import Endpoint, Retries, parse_url

KEY_VARIABLE = "SGLANG_API_KEY"  # It is not a config field, so that it is never saved.

_CONTROL_SECONDS, _UPDATE_SECONDS = 120, 1800
_VISIBLE_CHANGE = 1e-3  # With this share of the weights changed, log-probs cannot stay the same to the last bit.

log = logging.getLogger(__name__)


class Server:
    def __init__(self, url: str, context: int, connections: int, max_gap: float, patience: float) -> None:
        """`patience` is how many seconds a request waits, in all, while the server is down."""
        parse_url(url, f"rollout.urls must be like http://HOST:PORT. An API key goes in ${KEY_VARIABLE}")
        self.url, self._context, self._max_gap = url.rstrip("/"), context, max_gap
        self._endpoint = Endpoint(f"the SGLang server {self.url}", self.url, KEY_VARIABLE, connections)
        self.retries = Retries(self._endpoint.name, patience)
        self._lock = threading.Lock()
        self._checked: Snapshot | None = None  # This is the last snapshot that the server was seen to have.
        self._probed = np.zeros(0)  # These are the server's log-probs for that snapshot's probe.
        self._verified = False

    def call(self, route: str, body: dict[str, Any] | None = None, seconds: float = _CONTROL_SECONDS) -> Any:
        return self._endpoint.call(route, body, seconds)

    def invalidate(self) -> None:
        """The server may have restarted, so the next `ensure_weights` checks it again."""
        self._verified = False

    def ensure_weights(self, snapshot: Snapshot) -> None:
        """Returns once the server is known to have these weights."""
        with self._lock:
            if self._verified and self._checked is snapshot:
                return
            self.call("/ready")
            if self.call("/model_info")["weight_version"] != snapshot.name:
                if self._checked is snapshot:
                    log.warning("%s has lost its weights, and gets version %d again.", self.url, snapshot.version)
                self._check_model(snapshot)
                self._update(snapshot)
            elif self._checked is snapshot:
                self._verified = True
                return
            self._probed, self._checked, self._verified = self._check_logprobs(snapshot), snapshot, True

    def _update(self, snapshot: Snapshot) -> None:
        update = {"model_path": str(snapshot.folder), "weight_version": snapshot.name, "flush_cache": True}
        try:
            self.call("/update_weights_from_disk", update, _UPDATE_SECONDS)
        except Refused as error:
            # Its scheduler may still hold a request that has just ended. It keeps the old version's name until it can
            # flush, so a retry sends the update again.
            if "cache was not flushed" in str(error):
                raise Unavailable("it was too busy to flush its cache of the old weights") from error
            raise

    def _check_model(self, snapshot: Snapshot) -> None:
        """A wrong shape would kill the server, and a wrong name would be skipped in silence."""
        info = self.call("/server_info")
        if info["max_req_input_len"] < self._context:
            raise InputError(
                f"the SGLang server {self.url} takes {info['max_req_input_len']} tokens, and a rollout may have "
                f"{self._context}; start it with --context-length {self._context + SPARE_TOKENS} or more"
            )
        expected = stored_shapes(declared_architecture(find_model(info["model_path"], weights=False)))
        for name in expected | snapshot.shapes:
            if expected.get(name) != snapshot.shapes.get(name):
                raise InputError(
                    f"the SGLang server {self.url} runs another model, {info['model_path']}: {name} has the shape "
                    f"{expected.get(name)} there and {snapshot.shapes.get(name)} here"
                )

    def _check_logprobs(self, snapshot: Snapshot) -> np.ndarray:
        """One update moves log-probs less than rounding does, so agreeing with the trainer is not proof enough."""
        sampling = {"max_new_tokens": 1, "temperature": 0}
        body = {
            "input_ids": snapshot.probe,
            "sampling_params": sampling,
            "return_logprob": True,
            "logprob_start_len": 0,
        }
        meta = self.call("/generate", body)["meta_info"]
        if meta["weight_version"] != snapshot.name or meta["finish_reason"]["type"] == "abort":
            raise Unavailable("it did not keep the new weights")
        logprobs = np.array([row[0] for row in meta["input_token_logprobs"][1:]], float)
        failure = f"the SGLang server {self.url} says that it took weight version {snapshot.version}, but its log-probs"
        if not (gap := np.abs(logprobs - snapshot.logprobs).mean()) <= self._max_gap:
            raise ServiceError(f"{failure} are {gap:.3f} from the trainer's, above rollout.max_logprob_gap")
        last = self._checked
        changed = last is not None and np.mean(snapshot.weight_sample != last.weight_sample) > _VISIBLE_CHANGE
        if changed and np.array_equal(logprobs, self._probed):
            raise ServiceError(f"{failure} are exactly those of the last version")
        return logprobs
