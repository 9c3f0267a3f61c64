"""Conversations for a warm-up on `sysadmin`: they teach a very small model the commands, but not the job.

Each is a real repair, under a ticket that names no symptom. They show how to read a command's output and
act on it, and say nothing about where a symptom points. That is left to GRPO.
"""

from typing import Any

from burnish.envs.sysadmin import Sysadmin

REPAIRS = {
    "process": ("top", "kill {}"),
    "disk": ("du", "rm {}"),
    "permission": ("ls", "chmod 644 {}"),
    "service": ("systemctl", "systemctl restart {}"),
}
_VAGUE = ("Please have a look.", "Users are complaining.", "An alert fired.", "This needs fixing.", "Help!")


def conversations() -> list[dict[str, Any]]:
    """1,000 of them, on machines that no training or held-out row has."""
    rows = []
    for seed in range(20_000, 21_000):
        environment = Sysadmin()
        system, _ = environment.reset(seed)
        look, repair = (
            f"$ {line.format(environment.machine.culprit)}" for line in REPAIRS[environment.incident]
        )
        turns = [("assistant", look), ("user", environment.step(look)[0]), ("assistant", repair)]
        ticket = [
            system,
            {"role": "user", "content": f"{_VAGUE[seed % len(_VAGUE)]} Host: web{seed % 9 + 1}."},
        ]
        rows.append({"messages": ticket + [{"role": role, "content": text} for role, text in turns]})
    return rows
