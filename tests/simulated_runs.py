"""Seeded runs with known faults. As a script, it prints how often the doctor finds each, and invents it.

python tests/simulated_runs.py [RUNS [SEED]]
"""

import sys
from collections import Counter

import numpy as np

from burnish.doctor.diagnosis import diagnose_log
from burnish.logs.reading.table import Table
from burnish.logs.reading.tidy import tidy

LENGTHS = (20, 50, 100, 300, 1000)


class Run:
    """A healthy run, and the faults that can be planted in it. `onset` is 0 before a fault, and 1 after."""

    def __init__(self, method, rng):
        self.rng, self.count = rng, int(rng.choice(LENGTHS))
        self.time = time = np.linspace(0, 1, self.count)
        self.start = rng.uniform(0.45, 0.7)
        self.onset = np.clip((time - self.start) / rng.uniform(0.01, 0.15), 0, 1)
        self.gain = (1 - np.exp(-(speed := rng.uniform(1, 6)) * time)) / (1 - np.exp(-speed))
        self.rho, self.size = rng.uniform(0, 0.5), rng.uniform(0.5, 1.5)
        self.prompts = int(rng.choice([8, 16, 64]))
        rate = np.minimum((time + 0.01) / rng.uniform(0.01, 0.1), 1) * (1.01 - time)
        self.log = {"step": np.arange(1, self.count + 1), "epoch": time * 0.99, "learning_rate": 1e-5 * rate}
        self.log["grad_norm"] = self.around(1, 0.3)
        getattr(self, method)()

    def noise(self):
        values = self.rng.standard_t(8, self.count + 20)
        for index in range(1, len(values)):
            values[index] = self.rho * values[index - 1] + np.sqrt(1 - self.rho**2) * values[index]
        return self.size * values[20:]

    def around(self, level, spread):
        return level * np.exp(spread * self.noise())

    def share(self, odds):
        return self.rng.binomial(8 * self.prompts, np.clip(odds, 0, 1), self.count) / (8 * self.prompts)

    def grpo(self):
        low = self.rng.uniform(0.25, 0.4)
        self.skill = low + self.rng.uniform(0.2, 0.35) * self.gain
        self.rewards(self.skill, self.rng.uniform(0.5, 0.8) + 0.15 * self.gain)
        self.log |= {
            "completions/mean_length": self.around(200 * (1 + self.rng.uniform(-0.3, 0.5) * self.gain), 0.1),
            "completions/clipped_ratio": self.share(self.rng.uniform(0, 0.1)),
            "kl": self.around(self.rng.uniform(0.005, 0.1) * self.gain, 0.3),
            "entropy": self.around(1 - self.rng.uniform(0.1, 0.6) * self.gain, 0.08),
            "clip_ratio/region_mean": self.around(0.005, 0.3),
            "sampling/sampling_logp_difference/mean": self.around(0.01, 0.2),
        }

    def rewards(self, skill, form):
        """Groups of eight, on prompts that differ in difficulty."""
        rng, shape = self.rng, (self.count, self.prompts)
        skill = np.clip(skill * self.around(1, 0.03) if np.max(skill) < 0.99 else skill, 1e-9, 1 - 1e-9)
        odds = rng.beta(4 * np.reshape(skill, (-1, 1)), 4 * (1 - np.reshape(skill, (-1, 1))), shape)
        right = rng.random((*shape, 8)) < odds[..., None]
        neat = rng.random((*shape, 8)) < np.reshape(form, (-1, 1, 1))
        total = right + 0.5 * neat
        self.log |= {"reward": total.mean((1, 2)), "frac_reward_zero_std": (total.std(2) == 0).mean(1)}
        for name, values in (("correct", right), ("format", neat)):
            self.log |= {
                f"rewards/{name}/mean": values.mean((1, 2)),
                f"rewards/{name}/std": values.std((1, 2)),
            }

    def sft(self):
        self.level = self.rng.uniform(1, 2.5) * (1 - self.rng.uniform(0.25, 0.6) * self.gain)
        self.log["loss"] = self.around(self.level, 0.05)
        self.held_out(self.level)

    def held_out(self, level):
        is_due = np.arange(self.count) % (self.count // 10) == self.count // 10 - 1
        self.log["eval_loss"] = np.where(is_due, self.around(level, 0.005), np.nan)

    def dpo(self):
        self.level = 0.693 * (1 - self.rng.uniform(0.25, 0.6) * self.gain)
        margin = self.around(self.gain, 0.1)
        self.log |= {"loss": self.around(self.level, 0.06 * np.sqrt(self.gain)), "rewards/margins": margin}
        self.log["rewards/chosen"] = self.gain * (self.rng.uniform(-0.1, 0.4) + 0.05 * self.noise())

    def scale(self, name, factor):
        self.log[name] = self.log[name] * factor

    def put(self, name, values):
        self.log[name] = values

    def flat(self):
        self.rewards(self.skill[0] + 0 * self.time, 0.7)


def _early(run):
    return np.clip(run.time / run.rng.uniform(0.2, 0.5), 0, 1)


def _second_epoch(run):
    run.put("epoch", 2 * run.time)
    run.scale("loss", 1 - run.rng.uniform(0.2, 0.4) * (run.time > 0.5))
    del run.log["eval_loss"]


# For each fault: its method, and how it is planted.
FAULTS = {
    "reward-collapse": (
        "grpo",
        lambda r: r.rewards(r.skill * (1 - r.onset * r.rng.uniform(0.7, 1)), 0.8 * (1 - r.onset)),
    ),
    "solved": ("grpo", lambda r: r.rewards(0.3 + 0.7 * _early(r), 1.0)),
    "stuck": ("grpo", lambda r: r.rewards(0 * r.time, 1.0)),
    "format-only": ("grpo", lambda r: r.rewards(r.rng.uniform(0, 0.2) + 0 * r.time, 0.1 + 0.7 * r.gain)),
    "reward-hacking": ("grpo", lambda r: r.rewards(0.5 - 0.3 * r.gain, 0.1 + 0.8 * r.gain)),
    "no-progress": ("grpo", Run.flat),
    "no-signal": ("grpo", lambda r: r.put("frac_reward_zero_std", r.share(r.rng.uniform(0.5, 0.8)))),
    "dead-reward": ("grpo", lambda r: r.rewards(r.skill, 0.0)),
    "reward-outage": ("grpo", lambda r: r.scale("rewards/format/mean", r.time < r.start)),
    "truncation": ("grpo", lambda r: r.put("completions/clipped_ratio", r.share(r.rng.uniform(0.4, 0.9)))),
    "length-blowup": ("grpo", lambda r: (r.flat(), r.scale("completions/mean_length", 1 + 3 * r.onset))),
    "entropy-collapse": ("grpo", lambda r: (r.flat(), r.scale("entropy", 1 - 0.93 * _early(r)))),
    "entropy-blowup": ("grpo", lambda r: (r.flat(), r.scale("entropy", 1 + 9 * r.onset))),
    "kl-blowup": ("grpo", lambda r: r.put("kl", r.log["kl"] + r.around(r.rng.uniform(2, 30), 0.5) * r.onset)),
    "reference-mismatch": (
        "grpo",
        lambda r: r.put("kl", r.log["kl"] + r.around(r.rng.uniform(0.05, 0.5), 0.2)),
    ),
    "sampler-mismatch": (
        "grpo",
        lambda r: r.scale("sampling/sampling_logp_difference/mean", 1 + 15 * r.onset),
    ),
    "off-policy": (
        "grpo",
        lambda r: r.put("clip_ratio/region_mean", r.around(r.rng.uniform(0.25, 0.5), 0.1)),
    ),
    "loss-blowup": (
        "sft",
        lambda r: (r.scale("loss", 1 + r.rng.uniform(1, 5) * r.onset), r.log.pop("eval_loss")),
    ),
    "overfitting": (
        "sft",
        lambda r: r.held_out(
            r.level + r.level[0] * r.rng.uniform(0.3, 0.6) * np.maximum(r.time - 0.4, 0) * 2
        ),
    ),
    "epoch-memorisation": ("sft", _second_epoch),
    "loss-scale": ("sft", lambda r: r.scale("loss", r.rng.choice([4, 8]))),
    "no-targets": ("sft", lambda r: r.scale("loss", r.time < r.start)),
    "non-finite": ("sft", lambda r: r.scale("grad_norm", np.where(r.time > r.start, np.inf, 1))),
    "zero-gradient": ("sft", lambda r: r.scale("grad_norm", r.time < r.start - 0.3)),
    "gradient-spikes": ("sft", lambda r: r.scale("grad_norm", 1 + 300 * (r.log["step"] % 17 == 0))),
    "lr-restart": ("sft", lambda r: r.scale("learning_rate", 1 + (r.time > r.start))),
    "chosen-falling": (
        "dpo",
        lambda r: r.put("rewards/chosen", r.log["rewards/chosen"] - r.rng.uniform(1, 4) * r.gain),
    ),
    "dpo-saturated": ("dpo", lambda r: r.scale("loss", np.exp(-r.rng.uniform(8, 20) * r.time))),
}


def diagnosis(method, plant, rng):
    plant(run := Run(method, rng))
    columns = {key: [None if np.isnan(v) else v for v in values.tolist()] for key, values in run.log.items()}
    return diagnose_log(*tidy(Table(columns), "simulated"))


def alarms(found):
    """Its warnings, and its outcome if that is one of the faults."""
    return {f.code for f in found.findings if f.severity != "info"} | {found.outcome} & FAULTS.keys()


def measure(runs, seed):
    """The share of each fault's runs in which it is found, and of healthy runs in which each is raised."""
    rng, false = np.random.default_rng(seed), Counter()
    found = {
        code: np.mean([code in alarms(diagnosis(method, plant, rng)) for _ in range(runs)])
        for code, (method, plant) in FAULTS.items()
    }
    for method in ("grpo", "sft", "dpo"):
        for _ in range(5 * runs):
            raised = alarms(diagnosis(method, lambda run: None, rng))
            false.update([*raised, *["any", f"any in {method}"] * bool(raised)])
    return found, {code: count / (5 * runs * (1 if " in " in code else 3)) for code, count in false.items()}


if __name__ == "__main__":
    found, false = measure(*[int(given) for given in sys.argv[1:]], *[100, 1][len(sys.argv) - 1 :])
    for code, share in found.items():
        print(f"| `{code}` | {share:.0%} | {false.pop(code, 0):.1%} |")
    print(*(f"{code}: {share:.1%}" for code, share in sorted(false.items())), sep="\n")
