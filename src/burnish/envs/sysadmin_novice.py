"""Conversations for a warm-up on `sysadmin`: they teach a very small model the commands, but not the job.

Each is a real repair, under the ticket of another machine that is drawn at random. They show how to read
a command's output and act on it, and say nothing about where a ticket points. That is left to GRPO.
"""

from typing import Any

from burnish.envs.sysadmin import Sysadmin

REPAIRS = {
    "process": ("ps", "kill {}"),
    "disk": ("du", "rm {}"),
    "permission": ("ls", "chmod 644 {}"),
    "service": ("systemctl", "systemctl restart {}"),
}


def conversations() -> list[dict[str, Any]]:
    """1,000 of them, on machines that no training or held-out row has."""
    rows = []
    for seed in range(20_000, 21_000):
        environment = Sysadmin()
        environment.reset(seed)
        look, repair = (
            f"$ {line.format(environment.machine.culprit)}" for line in REPAIRS[environment.incident]
        )
        turns = [("assistant", look), ("user", environment.step(look)[0]), ("assistant", repair)]
        ticket = Sysadmin().reset(seed + 1_000)
        rows.append({"messages": ticket + [{"role": role, "content": text} for role, text in turns]})
    return rows
