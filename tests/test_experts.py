"""Mixtures of experts: what LoRA goes on, the experts' products, and the load balance."""

import re
from collections import Counter

import families
import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file

import burnish
from burnish.config.schema import EngineConfig, LoraConfig
from burnish.core.sequences import TokenSequence
from burnish.model.kernels.experts import expert_layers, find_experts
from burnish.model.loading import lora
from burnish.model.loading.adapters import merge_adapter
from burnish.model.loading.checksums import matches_its_files
from burnish.model.loading.models import load_model, load_trained, save_model
from burnish.model.loading.source import open_source
from burnish.model.loading.targets import find_targets
from burnish.model.micro_batches import in_micro_batches
from burnish.model.policy import Policy
from burnish.model.routing import balance_metrics
from burnish.ranks import ALONE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
MIXTURES = [
    *("qwen3_moe", "qwen3_5_moe", "qwen3_next", "mixtral", "gpt_oss", "deepseek_v3", "glm4_moe", "lfm2_moe"),
    *("granitemoehybrid", "nemotron_h", "gemma4_moe"),
]
ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)(\.|$)")
IDS = torch.arange(20, 40)[None]
WEIGHTS = "adapter_model.safetensors"


def skeleton(name, **changes):
    with torch.device("meta"):
        return families.FAMILIES[name].kind(families.FAMILIES[name].config(**changes))


def adapted(folder, targets=SEVEN, dtype=torch.float32):
    settings = targets and LoraConfig(rank=3, alpha=5, targets=targets)
    model = load_model(open_source(folder), settings, dtype, seed=0)
    tiny.jolt(trained(model) if targets else (), 0.1)
    return model


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def policy_of(model, **engine):
    return Policy(model, torch.device("cpu"), torch.float32, EngineConfig(matmul="torch", **engine))


@pytest.mark.parametrize("name", MIXTURES)
def test_by_default_lora_goes_on_every_linear_layer_but_the_routers(name):
    model = skeleton(name)
    modules, parameters = find_targets(model, None)
    linear = {key for key, layer in model.get_decoder().named_modules() if isinstance(layer, torch.nn.Linear)}
    left = {key for key in linear if not any(path.endswith(f".{key}") for path in modules)}
    assert not parameters and not any(map(ROUTER.search, modules))
    of_mamba = {key for key in linear if key.endswith(("mamba.out_proj", "mixer.out_proj"))}
    assert left == of_mamba | set(filter(ROUTER.search, linear))


def test_a_router_is_known_by_its_shape_whatever_it_is_called():
    model = skeleton("qwen3_next", shared_expert_intermediate_size=4)  # as many as there are experts
    block = model.model.layers[0].mlp
    block.chooser = torch.nn.Sequential(torch.nn.Linear(families.WIDTH, 4))
    inside = [name for name in find_targets(model, None).modules if name.startswith("model.layers.0.mlp.")]
    assert inside == [f"model.layers.0.mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")]


@pytest.mark.parametrize(
    ("name", "targets", "reached"),
    [
        ("phi3", SEVEN, "mlp.down_proj mlp.gate_up_proj self_attn.o_proj self_attn.qkv_proj"),
        ("deepseek_v3", ["experts"], "experts.down_proj experts.gate_up_proj"),
        ("deepseek_v3", ["q_proj", "up_proj"], "experts.gate_up_proj mlp.up_proj shared_experts.up_proj"),
        ("deepseek_v3", ["experts.up_proj"], "experts.gate_up_proj"),
        ("nemotron_h", ["gate_proj", "experts.up_proj"], "experts.up_proj"),
        ("mixtral", ["w2", "gate"], "experts.down_proj gate.weight"),
        ("gemma4_moe", ["router.proj"], "router.proj"),
    ],
)
def test_targets_reach_fused_layers(name, targets, reached):
    modules, parameters = find_targets(skeleton(name), targets)
    found = {".".join(path.split(".")[-2:]) for path in modules + parameters}
    assert sorted(found) == reached.split()


@pytest.mark.parametrize(
    ("name", "targets", "unknown"),
    [("gpt2", SEVEN, "q_proj"), ("mixtral", ["q_proj", "v_porj"], "v_porj"), ("lfm2", ["conv"], "conv")],
)
def test_targets_that_are_misspelt_or_all_missing_are_refused(name, targets, unknown):
    with pytest.raises(burnish.InputError, match=f"has no layer '{unknown}'. It has"):
        find_targets(skeleton(name), targets)


def test_a_target_that_peft_refuses_is_blamed_on_the_setting(family_folder):
    with pytest.raises(burnish.InputError, match=r"^peft cannot .*out_proj.* Change lora.targets"):
        adapted(family_folder("nemotron_h"), ["out_proj"])


@pytest.mark.parametrize("name", MIXTURES)
@torch.no_grad()
def test_an_adapter_on_the_experts_loads_in_plain_peft_and_merges(family_folder, tmp_path, name):
    folder = family_folder(name)
    model = adapted(folder)
    save_model(model, tmp_path)
    stored = load_file(tmp_path / WEIGHTS)
    assert any(".experts." in key for key in stored) and not any(map(ROUTER.search, stored))
    expected = model(input_ids=IDS).logits
    plain = peft.PeftModel.from_pretrained(
        families.load(folder, name), tmp_path, strict_adapter_check="error"
    )
    merged = merge_adapter(load_trained(open_source(str(tmp_path)), torch.float32))
    for other in (plain, merged):
        assert tiny.relative_error(other(input_ids=IDS).logits, expected) < 1e-4


def test_a_long_list_of_layers_is_not_read_back_as_the_experts(tmp_path):
    folder = families.save(tmp_path / "model", "glm4_moe", num_hidden_layers=4)
    model = load_model(open_source(folder), LoraConfig(rank=2), torch.float32, seed=0)
    for saved in "ab":
        save_model(model, tmp_path / saved)
        model = load_model(open_source(str(tmp_path / saved)), LoraConfig(), torch.float32, seed=0)
        assert len(model.targeted_module_names) == 28 and not model.targeted_parameter_names


@pytest.mark.parametrize(
    ("name", "changes", "targets", "dtype"),
    [
        ("qwen3_moe", {}, SEVEN, torch.float32),
        ("qwen3_moe", {}, SEVEN, torch.bfloat16),
        ("qwen3_moe", {"moe_intermediate_size": 12}, ["down_proj"], torch.float32),  # no grouped product
        ("gpt_oss", {}, SEVEN, torch.float32),  # transposed, with biases
        ("gpt_oss", {}, None, torch.float32),
        ("nemotron_h", {}, SEVEN, torch.float32),  # no gate
    ],
)
def test_the_experts_compute_what_transformers_and_peft_do(tmp_path, name, changes, targets, dtype):
    model = adapted(families.save(tmp_path, name, **changes), targets)
    model.set_experts_implementation("eager")
    experts = find_experts(model, dtype)[0]
    x, shares = torch.randn(9, families.WIDTH, requires_grad=True), torch.rand(9, 2, requires_grad=True)
    chosen, weights = torch.tensor([[0, 3], [3, 1], [1, 0]] * 3), torch.randn(9, families.WIDTH)
    inputs = [x, shares, *trained(experts.layer)]
    results = [
        (y := forward(x, chosen, shares), *torch.autograd.grad((y * weights).sum(), inputs))
        for forward in (experts, experts, experts.layer)
    ]
    for ours, again, theirs in zip(*results, strict=True):
        assert torch.equal(ours, again)
        assert tiny.relative_error(ours, theirs) < (1e-5 if dtype == torch.float32 else 0.03)


def sequences():
    """Two prompts behind one long prefix, with answers that begin alike."""
    prefix = tuple(range(30, 60))
    return [
        TokenSequence((*prefix, prompt, 7, 8, last, 9), (31, 32, 34))
        for prompt in (70, 80)
        for last in (90, 100, 100)
    ]


def test_the_load_is_that_of_the_trained_tokens_however_the_batch_is_computed(family_folder):
    model, batch = adapted(family_folder("qwen3_moe")), sequences()
    expected = [Counter(), Counter()]
    for sequence in batch:
        logits = model(input_ids=torch.tensor([sequence.ids]), output_router_logits=True).router_logits
        for counts, layer in zip(expected, logits, strict=True):
            counts.update(layer[torch.tensor(sequence.trained) - 1].topk(2).indices.flatten().tolist())

    for engine in ({}, {"tokens_per_pass": 36, "checkpointing": True}, {"fast": False}):
        policy = policy_of(model, **engine)

        def work(micro_batch, policy=policy):
            policy.score([batch[index] for index in micro_batch], 1.0).logprobs.sum().backward()
            return policy.routing.load()

        loads = in_micro_batches(policy, [[sequence] for sequence in batch], work)
        totals = [sum(layer).tolist() for layer in zip(*loads, strict=True)]
        assert totals == [[counts[expert] for expert in range(4)] for counts in expected]
        assert len(loads) > 1 or "tokens_per_pass" not in engine


def test_balance_is_measured_on_the_whole_batch():
    halves = [[torch.tensor(first), torch.tensor([4, 0, 0, 0])] for first in ([2, 2, 0, 0], [0, 0, 2, 2])]
    expected = {"load_balance": (1 + 1 / 4) / 2, "max_load": (1 + 4) / 2, "frac_unused": 3 / 8}
    assert balance_metrics(halves) == pytest.approx({f"experts/{k}": v for k, v in expected.items()})
    assert balance_metrics([[], []]) == {}


def test_only_the_plain_path_copies_the_experts_and_it_keeps_no_copy(family_folder):
    model = adapted(family_folder("mixtral"))
    shapes = {weight.shape for _, base in expert_layers(model) for weight in base.parameters()}
    own = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def kept_copies(**engine):
        policy, kept = policy_of(model, **engine), []
        policy.memory.fit(16, {}, ALONE)
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: torch.zeros(0)):
            policy.score(sequences()[:1], 1.0)
        stacks = [t for t in kept if t.ndim == 3 and shapes & {t.shape, t.mT.shape}]
        return sum(tensor.untyped_storage().data_ptr() not in own for tensor in stacks)

    assert kept_copies(checkpointing=False) == kept_copies(fast=False) == 0
    assert kept_copies(fast=False, checkpointing=False) > 0


def test_the_budget_counts_each_expert_that_a_token_visits(tmp_path):
    def longest_prefix(visited):
        folder = families.save(tmp_path / str(visited), "mixtral", num_experts_per_tok=visited)
        return policy_of(adapted(folder)).memory.longest_prefix  # in proportion to a token's activations

    assert longest_prefix(4) > 1.2 * longest_prefix(1)


def test_a_run_on_the_experts_resumes_exactly_and_exports(
    settings, family_folder, read_log, tmp_path, capsys
):
    folder = family_folder("deepseek_v3")
    settings |= {"model": folder, "lora": {"rank": 2, "targets": SEVEN}, "beta": 0.1, "max_new_tokens": 4}
    settings["optimizer"]["schedule"] = "constant"
    unbroken = burnish.train(settings, steps=2, output=tmp_path / "unbroken")
    assert "this model has no q_proj, k_proj, v_proj, so" in " ".join("".join(capsys.readouterr()).split())
    burnish.train(settings, steps=1)
    resumed = burnish.train(settings, steps=2)
    assert (resumed.final / WEIGHTS).read_bytes() == (unbroken.final / WEIGHTS).read_bytes()
    assert all(2 / 8 <= record["experts/load_balance"] <= 1 for record in read_log())

    exported = families.load(burnish.export(resumed.output, tmp_path / "export"), "deepseek_v3")
    ours, theirs = (m.model.layers[1].mlp for m in (exported, families.load(folder, "deepseek_v3")))
    assert torch.equal(ours.gate.weight, theirs.gate.weight)
    assert not torch.equal(ours.experts.gate_up_proj, theirs.experts.gate_up_proj)


def test_a_loaded_model_needs_no_copy_and_its_experts_train_on(supervised, family_folder, tmp_path):
    model = families.load(family_folder("mixtral"), "mixtral")
    supervised |= {"model": model, "lora": {"rank": 2, "targets": SEVEN}, "batch_size": 1}
    assert not (burnish.train(supervised, steps=1).output / "start").exists()
    burnish.train(supervised, steps=2)
    expected = model(input_ids=IDS).logits
    later = burnish.train(supervised, steps=1, output=tmp_path / "later").output
    start = load_trained(open_source(str(later / "start")), torch.float32)
    assert tiny.relative_error(start(input_ids=IDS).logits, expected) < 1e-5


def test_a_changed_expert_differs_from_its_file(family_folder):
    model = families.load(family_folder("mixtral"), "mixtral")
    model.model.layers[1].mlp.experts.gate_up_proj.data[-1, -1, -1] += 1
    assert not matches_its_files(model, may_be_rounded=True)


@torch.no_grad()
def test_an_adapter_survives_the_renaming_that_peft_applies_on_loading(tmp_path):
    """transformers renames this family's `shared_expert.`, by a pattern that matches the new name too."""
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
    folder = tiny.save_model(tmp_path / "model", "laguna", **sizes, shared_expert_intermediate_size=16)
    save_model(model := adapted(folder), tmp_path)
    plain = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    for other in (plain, load_trained(open_source(str(tmp_path)), torch.float32)):
        assert tiny.relative_error(other(input_ids=IDS).logits, model(input_ids=IDS).logits) < 1e-5


def test_a_run_whose_adapter_covered_the_routers_still_resumes(supervised, family_folder, monkeypatch):
    supervised |= {"model": family_folder("qwen3_moe"), "batch_size": 1}
    with monkeypatch.context() as earlier_version:
        earlier_version.setattr(lora, "_layers", lambda *_: {"target_modules": "all-linear"})
        earlier_version.setattr(lora, "with_adapter", peft.get_peft_model)
        before = load_file(burnish.train(supervised, steps=1).final / WEIGHTS)
    after = load_file(burnish.train(supervised, steps=2).final / WEIGHTS)
    assert before.keys() == after.keys() and any(map(ROUTER.search, after))
