"""The built-in `sysadmin`: find what is wrong with a simulated machine, and repair it.

Every reward lies between 0 and 1 and giving up at once earns 0, so doing nothing never beats trying.
"""

import random
import re
from statistics import fmean

from burnish.data.messages import Message
from burnish.data.replies import without_reasoning
from burnish.envs.machine import INCIDENTS, Effect, Machine

SYSTEM = (
    "You repair a Linux server. Find the cause, then fix it. End each reply with one command, on a line "
    "that starts with $.\nLook: top, du, ls, systemctl\n"
    "Fix: kill PID, rm FILE, chmod MODE FILE, systemctl restart NAME\nGive up: exit"
)
_TICKETS = {
    "process": (
        "Everything is very slow and the load is high.",
        "The CPU has been at full load for an hour.",
        "The fans are loud and every request is slow.",
    ),
    "disk": (
        "Uploads fail: no space left on device.",
        "Nothing can be saved, the disk is full.",
        "Writes fail because there is no free space.",
    ),
    "service": (
        "Clients get: connection refused.",
        "One of our services is down.",
        "Something crashed and no longer answers.",
    ),
    "permission": (
        "The app says: permission denied.",
        "The app is not allowed to read its settings.",
        "Access to a config file is denied.",
    ),
}
_HOSTS = ("web", "db", "mail", "build", "cache", "proxy")
_COMMAND = re.compile(r"^[ \t]*\$[ \t]+(\S.*)", re.MULTILINE)


class Sysadmin:
    def reset(self, seed: int) -> list[Message]:
        rng = random.Random(f"sysadmin {seed}")
        self.incident = rng.choice(INCIDENTS)
        self.machine = Machine(self.incident, rng)
        self._effects: list[Effect] = []
        self._well_formed: list[bool] = []
        self._on_target: list[bool] = []
        ticket = f"{rng.choice(_TICKETS[self.incident])} Host: {rng.choice(_HOSTS)}{rng.randint(1, 9)}."
        return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": ticket}]

    def step(self, action: str) -> tuple[str, None, bool]:
        text = without_reasoning(action).strip()
        commands = _COMMAND.findall(text)
        # A command in another form still runs. It only earns nothing for its format.
        lines = [
            line.strip("` \t") for line in text.splitlines() if not re.fullmatch(r"\s*(```\w*)?\s*", line)
        ]
        line = (commands or lines[-1:] or [""])[0].strip()
        if line == "exit":
            return "", None, True
        effect = self.machine.run(line)
        is_alone = len(commands) == 1 and bool(_COMMAND.match(text.splitlines()[-1]))
        self._effects.append(effect)
        self._well_formed.append(is_alone and (effect.worked or effect.changes is not None))
        self._on_target.append(self.machine.culprit in line or self.machine.is_healthy)
        return effect.output, None, self.machine.is_healthy

    def get_reward(self) -> dict[str, float]:
        return {
            "reward_environment_execution": float(self.machine.is_healthy),
            "reward_format_compliance": fmean(self._well_formed or [0]),
            "reward_investigation_quality": self._investigation(),
            "reward_os_mechanics": self._mechanics(),
        }

    def _investigation(self) -> float:
        """1 for looking in the right place at once, and less for each command that came before."""
        for turn, effect in enumerate(self._effects, 1):
            if effect.reveals == self.incident:
                acted_blind = any(earlier.changes for earlier in self._effects[:turn])
                return 1 / turn / (1 + acted_blind)
        return 0.0

    def _mechanics(self) -> float:
        """The mean over changes: 1 for the right tool on the culprit, half if it was rough, a quarter for
        the right tool elsewhere. Any harm makes it 0."""
        grades = [
            (effect.changes == self.incident)
            * ((0.5 if effect.is_rough else 1.0) if on_target and effect.worked else 0.25)
            for effect, on_target in zip(self._effects, self._on_target, strict=True)
            if effect.changes
        ]
        return 0.0 if any(effect.is_harmful for effect in self._effects) else fmean(grades or [0])
