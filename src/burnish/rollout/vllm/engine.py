"""The `RolloutEngine` for vLLM servers. Weights reach them through a folder."""

import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from burnish.config.schema import Config
from burnish.core.rollouts import Request, Sampling, WeightSource
from burnish.core.sequences import Trajectory
from burnish.errors import InputError
from burnish.logs.files import new_folder, scratch_path
from burnish.model.policy import Policy
from burnish.rollout.vllm.agreement import Agreement
from burnish.rollout.vllm.pool import Pool
from burnish.rollout.vllm.server import Published
from burnish.rollout.vllm.turns import Turns

_FIRST_TOKENS = 16  # sampled on each server at start-up


class VllmEngine:
    is_remote = True

    def __init__(
        self,
        policy: Policy,
        pool: Pool | None,
        agreement: Agreement,
        config: Config,
        context_length: int | None,
        folder: Path,
    ) -> None:
        """Only the first rank has a `pool`. Weights are kept in the `folder` while a server may want them."""
        if getattr(policy.model, "targeted_parameter_names", None):
            raise InputError("vLLM cannot load LoRA on fused experts. Take them out of lora.targets.")
        self._least_context, temperature = config.max_new_tokens + 1, config.sampling[0]
        if config.environment:  # an episode may grow to this
            limits = filter(None, (config.environment.max_tokens, context_length))
            self._least_context = min(limits, default=self._least_context)
        self._policy, self._pool, self._agreement, self._temperature = policy, pool, agreement, temperature
        self._name = policy.ranks.on_main(lambda: f"burnish-{secrets.token_hex(4)}")
        self._folder, self._version = scratch_path(folder, self._name), 0
        self._published: dict[int, Published] = {}
        self._is_tried = False

    def prepare(self) -> None: ...

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Versions that nothing samples from, such as those between minibatches, are never written."""
        if self._version not in self._published:
            self._publish()
        if not self._is_tried:
            self._policy.ranks.on_main(self._try_servers)
            self._is_tried = True
        yield

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> list[Trajectory]:
        if not requests:
            return []
        assert self._pool and not sampling.truncates
        weights = self._published[self._version if sampling.version is None else sampling.version]
        for version in [version for version in list(self._published) if version < weights.version]:
            shutil.rmtree(self._published.pop(version).folder, ignore_errors=True)
        return Turns(self._pool, weights, requests, sampling).run()

    def recover(self, error: Exception, requests: int) -> bool:
        return False  # the pool has already tried again

    def update_weights(self, source: WeightSource) -> None:
        self._version = source.version

    def close(self) -> None:
        if self._pool:
            self._pool.close()  # first, or a server may be asked to read what is gone
            shutil.rmtree(self._folder, ignore_errors=True)

    def _publish(self) -> None:
        policy, version, agreement = self._policy, self._version, self._agreement
        folder = self._folder / f"step-{version}"

        def begin() -> Path:
            self._folder.mkdir(exist_ok=True)
            return stack.enter_context(new_folder(folder))

        with ExitStack() as stack:
            policy.weights.write_for_servers(policy.ranks.on_main(begin), policy.dtype)
            policy.ranks.on_main(stack.close)
        if not self._pool:
            self._published.clear()
        expected, trials = agreement.expect(version, self._temperature)
        self._published[version] = Published(
            version,
            f"{self._name}-{version}",
            folder,
            policy.weights.has_lora,
            agreement.probe,
            partial(agreement.weights_fault, version, expected),
            self._temperature,
            trials,
            partial(agreement.sampling_fault, trials),
            self._least_context,
        )

    def _try_servers(self) -> None:
        """A server is checked when it is first asked. One that is down leaves its request to the others."""
        assert self._pool
        rows = range(len(self._pool.servers))
        requests = [Request(self._agreement.probe, (row,), group=row) for row in rows]
        self.submit(requests, Sampling(_FIRST_TOKENS, frozenset(), self._temperature))
