"""LoRA gives what plain peft gives on any layout, and loads in peft and transformers."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.numpy import load_file
from workloads.ranks import TINY, assert_same_weights, at, make_plan, run
from workloads.task import pairs

from meshwright.base.errors import InputError
from meshwright.engines import Role, find_engine
from meshwright.engines.builtin.settings import CommonSettings
from meshwright.workloads.parallel_model import ParallelModel
from meshwright.workloads.rl.placed_models import PlacedModels
from meshwright.workloads.sequences import Sequences
from meshwright.workloads.world import CallMesh, World

TASK = Path(__file__).with_name("task.py")
SETTINGS = {"steps": 3, "lr": 1e-2, "eps": 1e-5, "lora_alpha": 6, "save": True}
ROLLOUTS = {"global_batch": 4, "samples_per_prompt": 4, "prompt_len": 3, "response_len": 5}
IDS = torch.tensor([[1, 5, 2, 7, 3]])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A pretrained model with biases, which tp must add once, and norms per head."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 16, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_bias": True}
    torch.manual_seed(0)
    model = transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(num_hidden_layers=2, **sizes, **heads)
    )
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


def adapter_folder(ranks, name="model"):
    return ranks.folder / "checkpoints" / name / "adapter"


def adapter(ranks, name="model"):
    return load_file(adapter_folder(ranks, name) / "adapter_model.safetensors")


def assert_same_run(first, second, names=("model",)):
    assert first.figures("loss")[-1] == pytest.approx(second.figures("loss")[-1], abs=1e-5)
    for name in names:
        assert_same_weights(adapter(first, name), adapter(second, name), 2e-5)
        assert_same_weights(first.weights(name), second.weights(name), 2e-5)


def assert_merged_equals_adapter(kind, base, ranks, name, **options):
    plain = kind.from_pretrained(base, **options)
    before = plain(IDS).logits
    adapted = PeftModel.from_pretrained(plain, adapter_folder(ranks, name))(IDS).logits
    merged = kind.from_pretrained(ranks.folder / "checkpoints" / name)(IDS).logits
    torch.testing.assert_close(merged, adapted, atol=1e-5, rtol=0)
    assert (merged - before).abs().max() > 1e-2


def test_dpo_takes_the_steps_of_plain_peft(base, tmp_path):
    def dpo(name, place, **changes):
        settings = SETTINGS | {"prompts": f"{TASK}:pairs", "max_grad_norm": 0} | changes
        batch = {"global_batch": 8, "seq_len": 4}
        options = {"model": base, "flow": "dpo", "batch": batch, "lora_rank": 3}
        return run(tmp_path / name, "rl", place, settings, **options)

    start = adapter_folder(dpo("start", at(micro_batch=16), lr=0, steps=1))
    ours = dpo("ours", at(dp=2, tp=2, zero=3, micro_batch=4))
    plain = transformers.AutoModelForCausalLM.from_pretrained(base)
    theirs = PeftModel.from_pretrained(plain, start, is_trainable=True)
    trained = [weight for weight in theirs.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-2, (0.9, 0.95), 1e-5, weight_decay=0)

    def margins():
        def score(row, side):
            ids = torch.tensor([row["prompt"] + row[side]])
            return -theirs(ids, labels=ids).loss * len(row[side])

        return torch.stack([score(row, "chosen") - score(row, "rejected") for row in pairs()])

    with torch.no_grad(), theirs.disable_adapter():
        reference = margins()
    for expected in ours.figures("loss"):
        loss = -torch.nn.functional.logsigmoid(0.1 * (margins() - reference)).mean()
        assert loss.item() == pytest.approx(expected, abs=1e-5)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    theirs.save_pretrained(tmp_path / "peft")
    assert_same_weights(adapter(ours), load_file(tmp_path / "peft/adapter_model.safetensors"), 2e-5)
    assert_merged_equals_adapter(transformers.AutoModelForCausalLM, base, ours, "model")


def test_ppo_on_four_ranks_gives_the_adapters_of_one(base, tmp_path):
    def ppo(name, places):
        settings = SETTINGS | {"prompts": f"{TASK}:prompts", "reward": f"{TASK}:graded"}
        settings |= {"kl": 0.1, "critic_lr": 1e-2}
        options = {"model": base, "flow": "ppo", "batch": ROLLOUTS, "lora_rank": 3}
        return run(tmp_path / name, "rl", places, settings, **options)

    alone = ppo("alone", at(micro_batch=8))
    places = {
        "*": at(dp=4, zero=3, micro_batch=2),
        "actor_generate": at(2, tp=2, micro_batch=16),
        "critic_train": at(dp=2, tp=2, zero=3, micro_batch=4, recompute="full"),
    }
    assert_same_run(ppo("placed", places), alone, ("model", "critic"))
    # The rollout has the adapters, and the reference does not.
    assert alone.figures("importance") == pytest.approx([1] * 3, abs=1e-5)
    assert alone.figures("kl")[0] == 0 and alone.figures("kl")[-1] > 1e-3
    kind = transformers.AutoModelForSequenceClassification
    assert_merged_equals_adapter(kind, base, alone, "critic", num_labels=1)


def train(folder, place, status=0, **changes):
    options = {"batch": {"global_batch": 4, "seq_len": 8}, "lora_rank": changes.pop("rank", 3)}
    settings = SETTINGS | {"lora_target_modules": "q_proj, down_proj"} | changes
    return run(folder, "train", place, settings, status=status, **options)


def test_a_checkpoint_holds_only_adapters_and_resumes_on_other_layouts(tmp_path):
    alone = train(tmp_path / "alone", at(micro_batch=4))
    train(tmp_path / "run", at(dp=2, zero=2, micro_batch=1), steps=1)
    files = (tmp_path / "run/checkpoints/step-000000001").glob("*.safetensors")
    stored = {name for path in files for name in load_file(path)}
    assert len(stored) == 3 * 2 * 2 * TINY["layers"] and all(".lora_" in name for name in stored)
    train(tmp_path / "run", at(dp=2, micro_batch=2), steps=2)
    assert_same_run(train(tmp_path / "run", at(dp=2, zero=2, micro_batch=2)), alone)
    config = json.loads((adapter_folder(alone) / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["task_type"]) == (3, 6, "CAUSAL_LM")

    refused = train(tmp_path / "run", at(), status=2, rank=4, lora_alpha=8, seed=1).output()
    assert all(f"{key} was" in refused for key in ("lora_rank", "lora_alpha", "seed"))


def test_dropout_changes_the_updates_and_repeats_after_a_resume(base, tmp_path):
    def grpo(name, steps, dropout):
        settings = {"prompts": f"{TASK}:prompts", "reward": f"{TASK}:graded", "steps": steps}
        settings = SETTINGS | settings | {"lora_dropout": dropout}
        options = {"model": base, "batch": ROLLOUTS, "lora_rank": 3}
        return run(tmp_path / name, "rl", at(micro_batch=16), settings, **options)

    whole = grpo("whole", 2, 0.5)
    assert whole.figures("importance")[-1] != pytest.approx(1, abs=1e-5)
    grpo("halves", 1, 0.5)
    assert_same_run(grpo("halves", 2, 0.5), whole)


def test_the_base_is_held_once_in_bf16_and_is_the_reference(base):
    options = {"model": base, "batch": ROLLOUTS, "lora_rank": 3, "dtype": "bf16"}
    plan = make_plan("rl", at(micro_batch=4), settings={"reward": "a.py:f", "kl": 1}, **options)
    models = PlacedModels(World(), plan, plan.flow, CommonSettings())
    actor, reference = models.nets["actor_train"], models.nets["reference_score"]
    assert reference.model is actor.model
    for name, weight in actor.model.named_parameters():
        assert weight.dtype == (torch.float32 if ".lora_" in name else torch.bfloat16)
    assert all(".lora_" in name for name in models.learners["actor_train"].state()["exp_avg"])

    batch = Sequences.of([([1, 2], [3, 4, 5])])
    for part in actor.parts().values():
        part.fill_(0.1)
    with torch.no_grad():
        alone = ParallelModel(reference.call, reference.mesh).token_scores(batch)
        assert torch.equal(reference.token_scores(batch), alone)
        assert not torch.allclose(actor.token_scores(batch), alone, atol=0.1)


@pytest.mark.parametrize("shape", [{"family": "gpt2", "kv_heads": 4}, {"family": "phi3"}])
def test_merged_weights_give_the_adapted_models_scores(shape):
    plan = make_plan("train", at(), model=TINY | shape, batch={"seq_len": 8}, lora_rank=2)
    (call,), batch = plan.flow.calls, Sequences.of([([1], [2, 3, 4])])
    mesh = CallMesh(World(), at())
    adapted = ParallelModel(call, mesh)
    plain = ParallelModel(plan.flow.with_options(lora_rank=0).calls[0], mesh)
    assert torch.equal(adapted.token_scores(batch), plain.token_scores(batch))
    for part in adapted.parts().values():
        part.normal_(std=0.1)
    for name, part in plain.parts().items():
        part.copy_(adapted.weights()[name])
    torch.testing.assert_close(adapted.token_scores(batch), plain.token_scores(batch))


def test_a_misspelt_target_and_settings_without_a_rank_are_refused(tmp_path):
    plan = make_plan("train", at(), batch={"seq_len": 8}, lora_rank=2)
    lora = CommonSettings(lora_target_modules=["q_proj", "v_prj"])
    with pytest.raises(InputError, match="Did you mean 'v_proj'"):
        ParallelModel(plan.flow.calls[0], CallMesh(World(), at()), 0, lora)
    plan = make_plan("train", at(), batch={"seq_len": 8})
    role = Role("main", settings={"lora_alpha": 8}, plan=plan, folder=tmp_path, workdir=tmp_path)
    with pytest.raises(InputError, match=r"Set plan\.lora_rank"):
        find_engine("train").command(role)
