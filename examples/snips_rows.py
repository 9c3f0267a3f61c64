"""Turns a clone of sonos/nlu-benchmark into train.jsonl and test.jsonl, for docs/tutorial.md.

python examples/snips_rows.py nlu-benchmark
"""

import json
import sys
from pathlib import Path


def tidy(text):
    return " ".join(text.split())


def rows(folder, pattern):
    for path in sorted(folder.glob(f"2017-06-custom-intent-engines/*/{pattern}")):
        # One file stores an emoji as two halves.
        text = path.read_bytes().decode(errors="surrogatepass")
        text = text.encode("utf-16", "surrogatepass").decode("utf-16")
        for intent, requests in json.loads(text).items():
            for parts in (request["data"] for request in requests):
                slots = {part["entity"]: tidy(part["text"]) for part in parts if "entity" in part}
                if len(slots) < sum("entity" in part for part in parts):
                    continue  # it has a slot twice, and an object has each key once
                yield {
                    "text": tidy("".join(part["text"] for part in parts)),
                    "intent": intent,
                    "slots": slots,
                }


if __name__ == "__main__":
    test = list(rows(Path(sys.argv[1]), "validate_*.json"))
    train = {row["text"].lower(): row for row in rows(Path(sys.argv[1]), "train_*_full.json")}  # no repeats
    for row in test:
        train.pop(row["text"].lower(), None)
    for name, table in (("train.jsonl", train.values()), ("test.jsonl", test)):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in table))
        print(f"{name}: {len(table):,} rows")
