import re
from pathlib import Path

import pytest
import tiny

from burnish import InputError
from burnish.config.load import load_config, parse_overrides
from burnish.config.messages import setting_keys

FILE = """
model: org/name
data: {train: data/train.jsonl, eval: "make.py:rows"}
epochs: 2
optimizer: {lr: 2e-4, schedule: cosine}
rewards:
  - math
  - {use: "rewards.py:brief", weight: 0.5, limit: 1e3}
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/sums.yaml").write_text(FILE)
    monkeypatch.chdir(tmp_path)
    return Path("project/sums.yaml")


def test_paths_in_a_file_follow_the_file_and_overrides_follow_the_working_folder(file, tmp_path):
    config = load_config(file)
    assert config.model == "org/name"
    assert config.data.train == str(tmp_path / "project/data/train.jsonl")
    assert config.data.eval == f"{tmp_path}/project/make.py:rows"
    assert config.rewards[1].use == f"{tmp_path}/project/rewards.py:brief"
    assert config.rewards[1].options == {"limit": 1000}
    assert config.output == str(tmp_path / "runs/sums")
    assert load_config(file, {"data.train": "other.jsonl"}).data.train == str(tmp_path / "other.jsonl")


def test_overrides(file):
    arguments = [
        "optimizer.lr=1e-4",
        "steps=010",
        "lora=null",
        "rewards.0.weight=2",
        "data.system_prompt=A: b #1",
    ]
    config = load_config(file, parse_overrides(arguments))
    assert (config.optimizer.lr, config.optimizer.schedule) == (1e-4, "cosine")
    assert (config.steps, config.epochs, config.lora) == (10, None, None)
    assert (config.rewards[0].use, config.rewards[0].weight) == ("math", 2)
    assert config.data.system_prompt == "A: b #1"
    assert load_config(file, {"optimizer": {"warmup": 3}}).optimizer.lr == 2e-4


def test_the_callers_dict_is_left_alone():
    settings = {"model": "m", "data": {"train": "t.jsonl"}, "rewards": [{"use": "math"}]}
    load_config(settings, {"rewards.0.weight": 3, "data.chat": False})
    assert settings == {"model": "m", "data": {"train": "t.jsonl"}, "rewards": [{"use": "math"}]}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("group_sise=4", "unknown key 'group_sise'. Did you mean 'group_size'"),
        ("optimizer.shedule=linear", "Did you mean 'schedule'"),
        ("lr=1e-4", "Did you mean 'optimizer.lr'"),
        ("num_generations=4", "Did you mean 'group_size'"),
        ("temperature=0", "'temperature' is 0: should be greater than 0. At 0 every"),
        ("group_size=1", "'group_size' is 1"),
        ("steps=true", "'steps' should be a number"),
        ("beta=.nan", "finite"),
        ("loss=ppo", "grpo has no loss 'ppo'. The choices are: bnpo, cispo, dapo, dr_grpo, grpo"),
        ("lora=16", "should be a section"),
        ("optimizer.warmup=1.5", "whole number, or a share"),
        ("model.name=x", "has no 'name' inside it"),
        ("rewards.5.weight=1", "position below 2"),
        ("rewards=[]", "rewards: .math."),
        ("rewards.0.weight=0 rewards.1.weight=0", "every reward has weight 0"),
        ("data.train=[", "not valid YAML"),
        ("eval_every=2 data.eval=null", "needs held-out rows"),
        ("data.eval_split=0.1", "both set"),
        ("method=dpo beta=0", "DPO learns nothing"),
        ("method=dpo loss=dapo", "dpo has no loss 'dapo'"),
        ("method=dpo loss=ipo label_smoothing=0.1", "has no 'label_smoothing'"),
        ("data.train={hub:a}", "should be a file"),
        ("steps", "Write key=value"),
    ],
)
def test_a_bad_setting_names_the_key_and_the_fix(file, override, message):
    with pytest.raises(InputError, match=message):
        load_config(file, parse_overrides(override.split()))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FILE + "epochs: 3\n", "line 9: 'epochs' is given twice"),
        (FILE + "steps: 3\n", "both set"),
        (FILE + "\tseed: 3\n", "line 9"),
        (FILE + "seed: !!python/object/apply:os.getpid []\n", "could not determine a constructor"),
        ("", "holds no settings"),
        ("steps: 3", "'model' is missing"),
    ],
)
def test_a_bad_file(file, text, message):
    file.write_text(text)
    with pytest.raises(InputError, match=f"sums.yaml.*{message}"):
        load_config(file)


def test_a_mistyped_recipe_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'quickstart'"):
        load_config("quickstrat")


def test_a_secret_among_the_options_is_refused_and_not_shown():
    with pytest.raises(InputError, match="environment variable") as error:
        tiny.config(rewards=[{"use": "a.py:b", "api_key": "sk-123"}])
    assert "sk-123" not in str(error.value)


def test_each_method_has_its_defaults_and_says_what_it_ignores(file):
    warnings = []
    config = load_config(file, {"method": "dpo", "updates_per_rollout": 2}, warnings.append)
    assert (config.loss, config.beta, config.updates_per_batch) == ("sigmoid", 0.1, 1)
    assert warnings == ["'updates_per_rollout' is not a setting of dpo, and is ignored."]


@pytest.mark.parametrize(
    "changes",
    [{"advantage": len}, {"advantage": "mine.py:rank"}, {"advantage": {"use": len}}, {"environment": dict}],
)
def test_a_function_that_the_method_would_ignore_is_refused(file, changes):
    with pytest.raises(InputError, match=f"'{next(iter(changes))}' is not a setting of sft, so its function"):
        load_config(file, {"method": "SFT"} | changes)


def test_choices_are_read_in_any_letter_case_and_other_text_is_kept(file):
    arguments = "method=GRPO loss=Dr_GRPO optimizer.schedule=Linear trackers=[WandB] device=CPU"
    arguments += " scale_rewards=None rewards=[Math,{use:%My.py:Mark,name:%Mark}] sft_first.dtype=Float32"
    config = load_config(file, parse_overrides(text.replace("%", " ") for text in arguments.split()))
    assert (config.method, config.loss, config.optimizer.schedule) == ("grpo", "dr_grpo", "linear")
    assert (config.trackers, config.device, config.scale_rewards) == (["wandb"], "cpu", "none")
    assert [Path(reward.use).name for reward in config.rewards] == ["math", "My.py:Mark"]
    assert (config.rewards[1].name, config.sft_first) == ("Mark", {"dtype": "float32"})


def test_a_hub_name_is_told_from_a_path(file, tmp_path):
    def source(*arguments):
        return load_config(file, parse_overrides(arguments)).data.train

    hub = source("data.train=openai/gsm8k", "data.train.config=main")
    assert (hub.hub, hub.config, source("data.train=openai/gsm8k").hub) == (
        "openai/gsm8k",
        "main",
        "openai/gsm8k",
    )
    for path in ("project/typo", "nowhere/rows.jsonl"):
        assert source(f"data.train={path}") == str(tmp_path / path)


def test_epochs_become_steps():
    assert tiny.config(prompts_per_step=4).total_steps(10) == 3
    assert tiny.config(epochs=0.07, prompts_per_step=1, updates_per_rollout=2).total_steps(100) == 14


def test_every_setting_is_documented():
    text = (Path(__file__).parents[1] / "docs/config.md").read_text()
    documented = set(re.findall(r"^\| `([\w.]+)` \|", text, re.MULTILINE))
    assert set(setting_keys()) - documented == {"data", "optimizer", "engine", "rollouts"}


def test_the_links_between_the_docs_lead_somewhere():
    root = Path(__file__).parents[1]
    for page in (root / "README.md", *root.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / (name or page.name)).read_text("latin-1"), re.M)
            anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
            assert anchor in {"", *anchors}, f"{page.name}: {name}#{anchor}"


def test_a_recipes_task_reward_goes_when_its_rewards_are_replaced():
    assert load_config("quickstart", {"rewards.1.weight": 0.5}).task_reward == "correct"
    for overrides in ({"rewards": ["math"]}, {"rewards.0": "math"}):
        assert load_config("quickstart", overrides).task_reward is None
        assert load_config("quickstart", overrides | {"task_reward": "math"}).task_reward == "math"
