"""KTO, distillation and reward modelling on two ranks, against one."""

import json

import jobs
import pytest
from processes import torchrun

import burnish


def test_ranks_change_only_rounding(model_folder, tmp_path, read_log):
    rows = [
        {"prompt": f"{n}?", "completion": "Yes." if n % 2 else "How many?", "label": n % 2} for n in range(9)
    ]
    own = {
        "kto": {"data": {"train": rows}, "eval_every": None},
        "distill": {"teacher": model_folder("llama")},
        "reward": {},
    }
    configs = [
        jobs.job(method, model_folder("qwen3"), tmp_path / f"{method}-{name}", lora=lora, **changes)
        for method, changes in own.items()
        for name, lora in (("lora", {}), ("all", None))
    ]
    (tmp_path / "jobs.json").write_text(json.dumps(configs))
    torchrun(2, jobs.__file__, tmp_path / "jobs.json")
    for config in configs:
        alone = burnish.train(config, output=config["output"] + "-alone").output
        for found, expected in zip(read_log(run=config["output"]), read_log(run=alone), strict=True):
            keys = expected.keys() & {"loss", "grad_norm", "kl", "eval_loss"}
            assert [found[k] for k in keys] == pytest.approx([expected[k] for k in keys], rel=1e-3, abs=1e-4)
