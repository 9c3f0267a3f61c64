"""Runs one trainer on one workload, in a process of its own so that time and peak memory are its alone."""

import importlib
import json
import resource
import sys
import time
from dataclasses import asdict
from pathlib import Path

from workloads import MODEL, Workload

from burnish.recipes import word_problems


def held_out_accuracy(adapter: Path, max_new_tokens: int) -> float:
    """Greedy accuracy by plain `peft` and `transformers`, so that neither trainer marks its own work."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, adapter).merge_and_unload()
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


def main(trainer: str, settings: str, seed: str, folder: str) -> None:
    workload, output = Workload(**json.loads(settings)), Path(folder)
    start = time.perf_counter()
    run = getattr(importlib.import_module(f"{trainer}_side"), workload.method)
    steps = run(workload, int(seed), output / "run")
    result = {
        "steps": [asdict(step) for step in steps],
        "wall": time.perf_counter() - start,
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        * (1 if sys.platform == "darwin" else 1024),
    }
    if workload.whole_run:
        result["accuracy"] = held_out_accuracy(output / "run" / "final", workload.max_new_tokens)
    (output / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
