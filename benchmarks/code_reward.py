"""How many programs a second the reward `code` scores: python benchmarks/code_reward.py HumanEval.jsonl.gz"""

import gzip
import json
import sys
import time

from burnish.data.row import Row
from burnish.rewards.base import Batch, Completion, RewardContext
from burnish.rewards.code.reward import Code

if __name__ == "__main__":
    with gzip.open(sys.argv[1], "rt") as file:
        rows = list(map(json.loads, file))
    batch = Batch([Completion(Row("", row["prompt"], row), row["canonical_solution"]) for row in rows])
    reward = Code("test")
    reward.start(RewardContext())
    started = time.perf_counter()
    passed = reward.score(batch).count(1.0)
    rate = len(rows) / (time.perf_counter() - started)
    print(f"{passed} of {len(rows)} pass, at {rate:.0f} programs a second.")
