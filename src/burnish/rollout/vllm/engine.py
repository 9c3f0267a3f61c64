"""The `RolloutEngine` for vLLM servers. Weights reach them through a folder."""

import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from burnish.core.rollouts import Request, Sampling, WeightSource
from burnish.core.sequences import Trajectory
from burnish.errors import RunFailed
from burnish.logs.files import new_folder, scratch_path
from burnish.model.policy import Policy
from burnish.rollout.vllm.agreement import Agreement
from burnish.rollout.vllm.pool import Pool
from burnish.rollout.vllm.server import Published
from burnish.rollout.vllm.turns import Turns

_TRIALS, _TRIAL_TOKENS = 16, 16  # sampled on each server at start-up


class VllmEngine:
    is_remote = True

    def __init__(
        self, policy: Policy, pool: Pool | None, agreement: Agreement, temperature: float, folder: Path
    ) -> None:
        """Only the first rank has a `pool`. Weights are kept in the `folder` while a server may want them."""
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
            self._try_sampling()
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
        self._published[version] = Published(
            version,
            f"{self._name}-{version}",
            folder,
            policy.weights.has_lora,
            agreement.probe,
            partial(agreement.weights_fault, version, agreement.expect(version)),
            self._temperature != 1,
        )

    def _try_sampling(self) -> None:
        agreement, sampling = self._agreement, Sampling(_TRIAL_TOKENS, frozenset(), self._temperature)

        def sample() -> tuple[list[str], list[Trajectory]]:
            assert self._pool
            rows = range(_TRIALS * len(self._pool.servers))
            requests = [Request(agreement.probe, (row,)) for row in rows]
            turns = Turns(self._pool, self._published[self._version], requests, sampling)
            return [server.url for server in self._pool.servers], turns.run([row // _TRIALS for row in rows])

        def judge() -> None:
            for place, url in enumerate(urls):
                own = slice(place * _TRIALS, (place + 1) * _TRIALS)
                if fault := agreement.sampling_fault(trajectories[own], scored[own]):
                    raise RunFailed(f"The server {url} {fault}")

        urls, trajectories = self._policy.ranks.on_main(sample)
        scored = agreement.score([trajectory.sequence for trajectory in trajectories], self._temperature)
        self._policy.ranks.on_main(judge)
