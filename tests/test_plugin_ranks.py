"""Plug-ins and a loop of one's own on two real ranks, against one process. As a script, it is a rank."""

import json
import sys
from pathlib import Path

import jobs
import pytest
import tiny
import torch
from plugin_runs import weights
from processes import torchrun

import burnish


def loss(logprobs, ref_logprobs, entropy, advantage, sequence_ids):
    return -advantage * logprobs * (1 + sequence_ids) + (logprobs - ref_logprobs).square() - 0.1 * entropy


class Tally:
    """Each rank's count is its own. Only the last rank asks to stop, and only it fails."""

    count = 0

    def on_step(self, run):
        self.count += 1 + jobs.RANK
        if jobs.RANK and run.step == 1:
            raise ValueError("only here")
        if jobs.RANK and self.count == 6:
            run.stop()

    def state_dict(self):
        return self.count

    def load_state_dict(self, state):
        self.count = state


def job(model, folder):
    return jobs.job("grpo", model, folder / "run", loss=loss, beta=0, eval_every=None)


def own_loop(model, folder):
    for name, lora in (("lora", {"rank": 4}), ("all", None)):
        with burnish.Learner(model, lora=lora, optimizer={"lr": 3e-3, "eps": 1e-3}, device="cpu") as learner:
            for _ in range(2):
                for prompts in (["How many?", "Who?", "Why?"], ["And then?"]):  # the last leaves a rank idle
                    batch = [t for group in learner.sample(prompts, 2, max_new_tokens=4) for t in group]
                    learner.forward_backward(batch, loss, advantage=[len(t.text) - 5 for t in batch])
                learner.step()
            learner.save(folder / name)


def test_two_ranks_give_what_one_process_does(model_folder, tmp_path):
    spread, alone = tmp_path / "spread", tmp_path / "alone"
    torchrun(2, __file__, model_folder(), spread)
    own_loop(model_folder(), alone)
    burnish.train(job(model_folder(), alone), steps=3)
    for name in ("lora", "all", "run/final"):
        assert tiny.relative_error(weights(spread / name), weights(alone / name)) < 1e-4, name
    states = [json.loads((spread / f"run/checkpoint-3/plugins-{rank}.json").read_text()) for rank in (0, 1)]
    assert [list(state.values()) for state in states] == [[3], [6]]


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    model, folder = sys.argv[1], Path(sys.argv[2])
    own_loop(model, folder)
    with pytest.raises(burnish.RunFailed, match="only here"):
        burnish.train(job(model, folder), callbacks=[Tally()])
    assert burnish.train(job(model, folder), callbacks=[Tally()]).steps == 3
