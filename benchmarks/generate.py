"""`burnish generate` beside batched greedy `generate` in transformers, on one model and the same rows.

python benchmarks/generate.py EXPORTED_MODEL rows.jsonl --column text
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import burnish


def with_burnish(model: str, texts: list[str], limit: int, column: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        rows, path = [{column: text} for text in texts], Path(folder, "out.jsonl")
        burnish.generate(model, rows, path, max_new_tokens=limit, display="none")
        return [json.loads(line)["completion"] for line in path.read_text().splitlines()]


def with_transformers(name: str, texts: list[str], limit: int, batch_size: int) -> list[str]:
    """Rows of similar length share a batch, which spares it padding and waiting."""
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    order = sorted(range(len(texts)), key=lambda row: len(tokenizer.encode(texts[row])))
    answers: dict[int, str] = {}
    for start in range(0, len(order), batch_size):
        rows = order[start : start + batch_size]
        chats = [[{"role": "user", "content": texts[row]}] for row in rows]
        batch = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        ids = model.generate(**batch, max_new_tokens=limit, do_sample=False)[:, batch["input_ids"].shape[1] :]
        answers.update(zip(rows, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True))
    return [answers[row] for row in range(len(texts))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a merged model, so that transformers does not pay for an adapter")
    parser.add_argument("rows", type=Path, help="a JSON Lines file")
    parser.add_argument("--column", default="prompt")
    parser.add_argument("--max-new-tokens", type=int, default=96)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 64, 128], help="for transformers")
    options = parser.parse_args()
    texts = [json.loads(line)[options.column] for line in options.rows.read_text().splitlines()]
    task = options.model, texts, options.max_new_tokens
    with_burnish(options.model, texts[:1], 2, options.column)  # so that neither pays for imports
    with_transformers(options.model, texts[:1], 2, 1)

    started = time.perf_counter()
    ours, seconds = with_burnish(*task, options.column), time.perf_counter() - started
    print(f"Burnish: {seconds:.1f} s for {len(texts)} rows, with loading", flush=True)
    for size in options.batch_sizes:
        started = time.perf_counter()
        theirs, taken = with_transformers(*task, size), time.perf_counter() - started
        same = sum(one == other for one, other in zip(ours, theirs, strict=True))
        print(
            f"transformers at {size}: {taken:.1f} s, {taken / seconds:.2f}x as long, {same} rows the same",
            flush=True,
        )


if __name__ == "__main__":
    main()
