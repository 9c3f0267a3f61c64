"""A 360M teacher that is tuned on SNIPS teaches the 135M model from unlabelled requests, in two ways.

One student learns the format from the teacher's answers, and is then distilled. The other spends the same
time on more of the teacher's answers, with SFT alone. docs/distillation.md has the figures.

python benchmarks/distill.py train.jsonl test.jsonl FOLDER
"""

import argparse
import json
import random
import time
from pathlib import Path
from typing import Any

import burnish

TEACHER, STUDENT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, TEACHER_STEPS, WARM_UP_STEPS, DISTILL_STEPS, TEST_ROWS = 8, 72, 20, 24, 300
PROMPTING = {"system_prompt": "Give the request's intent and slots as JSON.", "prompt_template": "{text}"}
LABELLED = PROMPTING | {"completion_template": '{{"intent": "{intent}", "slots": {slots}}}'}
OPTIMIZER = {"lr": 1e-3, "warmup": 5, "min_lr_ratio": 0.1}
SHOWN = ("json/intent_accuracy", "json/slots_f1", "json/exact_match")

Rows = list[dict[str, Any]]


def train(output: Path, model: str | Path, data: dict[str, Any], **settings: Any) -> float:
    """One epoch. Returns the seconds that its steps took."""
    steps = len(data["train"]) // BATCH
    burnish.train({}, output=output, model=str(model), data=data, steps=steps, max_new_tokens=96, **settings)
    return sum(json.loads(line)["step_time"] for line in (output / "metrics.jsonl").read_text().splitlines())


def sft(output: Path, model: str, data: dict[str, Any]) -> float:
    return train(output, model, data, method="sft", batch_size=BATCH, lora={"rank": 32}, optimizer=OPTIMIZER)


def label(teacher: Path, requests: Rows, path: Path) -> tuple[Rows, float]:
    """The teacher's greedy answers, and the seconds that they took."""
    if not (clock := path.with_suffix(".seconds")).exists():
        path.unlink(missing_ok=True)
        started = time.perf_counter()
        burnish.generate(teacher, requests, path)
        clock.write_text(str(time.perf_counter() - started))
    return list(map(json.loads, path.read_text().splitlines())), float(clock.read_text())


def measure(test: Path, run: Path, **against: Any) -> None:
    data = LABELLED | {"train": str(test), "eval": str(test), "max_eval_rows": TEST_ROWS}
    task = {"model": str(run / "final"), "data": data, "rewards": ["json"], "max_new_tokens": 96}
    result = burnish.evaluate(task, samples=0, output=run.with_name("eval"), **against)
    print(result.summary, *(f"{name}: {result.measures[name]}" for name in SHOWN), sep="\n", flush=True)


def main(rows: Path, test: Path, folder: Path) -> None:
    """A second call carries on where the first stopped."""
    table = list(map(json.loads, rows.read_text(encoding="utf-8").splitlines()))
    random.Random(0).shuffle(table)
    teacher, warm, distilled, copied = (folder / name for name in ("teacher", "warm", "distilled", "copied"))
    sft(teacher, TEACHER, LABELLED | {"train": table[: BATCH * TEACHER_STEPS]})
    requests = [{"text": row["text"]} for row in table[BATCH * TEACHER_STEPS :]]
    first, rest = requests[: BATCH * WARM_UP_STEPS], requests[BATCH * WARM_UP_STEPS :]

    answers, labelling = label(teacher, first, folder / "first.jsonl")
    warm_up = labelling + sft(warm, STUDENT, PROMPTING | {"train": answers})
    distilling = train(
        distilled,
        warm / "final",
        PROMPTING | {"train": rest[: BATCH * DISTILL_STEPS]},
        method="distill",
        teacher=str(teacher),
        prompts_per_step=BATCH,
        forward_weight=0.9,
        optimizer=OPTIMIZER,
    )
    steps = round(WARM_UP_STEPS * distilling / warm_up)
    more, seconds = label(teacher, rest[: BATCH * steps], folder / "more.jsonl")
    copying = labelling + seconds + sft(copied, STUDENT, PROMPTING | {"train": answers + more})

    print(f"The warm-up took {warm_up:.0f} s, and {warm_up + distilling:.0f} with the distillation.")
    print(f"SFT alone, on {len(answers + more)} of the teacher's answers, took {copying:.0f} s.", flush=True)
    measure(test, distilled, against=copied)
    measure(test, distilled, against=warm)
    measure(test, teacher)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("rows", "test", "folder"):
        parser.add_argument(name, type=Path)
    main(**vars(parser.parse_args()))
