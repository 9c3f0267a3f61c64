"""Runs one trainer on one workload, in a process of its own so that time and peak memory are its alone."""

import importlib
import json
import resource
import sys
import time
from dataclasses import asdict
from pathlib import Path

from workloads import MARKS, MODEL, Workload

from burnish.recipes import word_problems


def held_out_accuracy(adapter: Path | None, max_new_tokens: int) -> float:
    """Greedy accuracy by plain `peft` and `transformers`, so that neither trainer marks its own work."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if adapter:
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    rows = word_problems.held_out()
    chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    outputs = model.generate(**inputs, do_sample=False, max_new_tokens=max_new_tokens)
    right = [
        word_problems.correct(
            tokenizer.decode(ids, skip_special_tokens=True), row["answer"], tokenizer.eos_token_id in ids
        )
        for row, ids in zip(rows, outputs[:, inputs["input_ids"].shape[1] :].tolist(), strict=True)
    ]
    return sum(right) / len(right)


def peak_flops() -> float:
    """The best rate of a large fp32 product, by torch's two libraries or by our kernel."""
    import torch

    from burnish.model.kernels.matmul import MATMULS, has_onednn
    from burnish.model.kernels.native.library import library

    x, seconds = torch.randn(2048, 2048), []
    for name in ("torch", *["onednn"] * has_onednn(), *["native"] * bool(library())):
        matmul = MATMULS[name]
        weight = matmul.pack(x)
        for _ in range(8):
            start = time.perf_counter()
            matmul.linear(x, weight, None)
            seconds.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(seconds)


def main(trainer: str, settings: str, seed: str, folder: str) -> None:
    workload, output = Workload(**json.loads(settings)), Path(folder)
    start = time.time()
    run = getattr(importlib.import_module(f"{trainer}_side"), workload.method)
    steps = run(workload, int(seed), output / "run")
    result = {
        "steps": [asdict(step) for step in steps],
        "wall": time.time() - start,
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        * (1 if sys.platform == "darwin" else 1024),
    }
    result["peak_flops"] = peak_flops() if any(step.flops for step in steps) else 0
    if workload.whole_run:
        marks = {step: output / "run" / f"checkpoint-{step}" for step in MARKS if step < workload.steps}
        result["curve"] = [  # the step, the seconds until it was saved, and the accuracy
            (step, path.stat().st_mtime - start, held_out_accuracy(path, workload.max_new_tokens))
            for step, path in (marks | {workload.steps: output / "run" / "final"}).items()
        ]
    (output / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
