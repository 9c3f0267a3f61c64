"""A callback that logs a number of its own, ends the run when it is low enough, and survives a resume."""

import sys

import burnish

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = [{"prompt": f"Say {n} like a pirate.", "completion": f"Arr, {n}, matey!"} for n in range(40)]


class StopWhenLow:
    """Stops once the smoothed loss has fallen to a share of the first one."""

    def __init__(self, share):
        self.share, self.first, self.smoothed = share, None, None

    def on_step(self, run, record):
        if self.first is None:
            self.first = self.smoothed = record["loss"]
        self.smoothed += 0.5 * (record["loss"] - self.smoothed)
        record["smoothed_loss"] = self.smoothed  # it goes to metrics.jsonl, and to any tracker
        if self.smoothed < self.share * self.first:
            run.stop()

    def state_dict(self):
        return {"first": self.first, "smoothed": self.smoothed}

    def load_state_dict(self, state):
        self.first, self.smoothed = state["first"], state["smoothed"]


result = burnish.train(
    {"method": "sft", "model": MODEL, "data": {"train": ROWS}},
    output="runs/callback",
    callbacks=[StopWhenLow(share=0.75)],
    batch_size=4,
    steps=100,
    optimizer={"lr": 1e-3},
)
print(f"It took {result.steps} of 100 steps.")
