"""The engines of the Hugging Face family: Trainer, TRL, axolotl and LLaMA-Factory."""

import json
import random
import sys
from dataclasses import replace

import pytest
from beds.jobs import Project
from engines import hf_runs
from engines.asking import ask, assert_accepted
from engines.cases import HUGGING_FACE, job, random_plan
from engines.hf_readers import settings as settings_in

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.engines import Role, SettingError, find_engine
from meshwright.runs.planning import Request, export_plan
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Batch, Pin
from meshwright.spec.layout import Layout

TINY = {"layers": 2, "hidden": 64, "heads": 4, "vocab": 32}


def planned(name, flow="sft", settings=None, pin=None, workdir=None, model="qwen3-1.7b", **options):
    """Return a plan on one node, and its export's settings."""
    pins = {"train" if flow == "sft" else "actor_train": Pin(**pin)} if pin else {}
    request = Request(job(model, flow, pins=pins, **options), name, settings or {}, use_cache=False)
    request = replace(request, workdir=workdir) if workdir else request
    plan = request.plan()
    return plan, settings_in(export_plan(plan, request))


def test_the_real_argument_classes_accept_random_exports(tmp_path):
    rng = random.Random(4)
    plans = [random_plan(name, rng) for name in ("trainer", "trl", "trl") for _ in range(20)]
    # The engine `deepspeed` serves the Trainer too. It leaves recomputation to the script.
    plain = (random_plan("deepspeed", rng) for _ in range(20))
    plans += [plan for plan in plain if plan.calls["train"].layout.recompute == "none"]

    def settings(plan):
        for_trainer = {"config_flag": "--deepspeed", "gradient_clipping": 0.5}
        return for_trainer if plan.engine == "deepspeed" else {}

    assert_accepted(plans, ask(sys.executable, "huggingface", plans, settings, tmp_path))


@pytest.mark.slow
def test_trl_trains_under_fsdp_on_two_ranks(loopback, tmp_path):
    result = hf_runs.train(Project(loopback, tmp_path), "trl", "sft", 3, sharding="fsdp")
    assert result["library"] == "FSDP"


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("transformers", "trainer"),
        ("hf-trainer", "trainer"),
        ("TRL", "trl"),
        ("LLaMA-Factory", "llamafactory"),
        ("llama_factory", "llamafactory"),
    ],
)
def test_the_usual_spellings_name_an_engine(spelling, name):
    assert find_engine(spelling).name == name


@pytest.mark.parametrize("name", HUGGING_FACE)
@pytest.mark.parametrize(
    "options",
    [
        {"pin": {"zero": 1}},
        {"offload_optimizer": True},
        {"sharding": "deepspeed"},
        {"settings": {"deepspeed": {"steps_per_print": 5}}},
    ],
    ids=str,
)
def test_deepspeed_is_chosen_only_where_the_job_needs_it(name, options):
    assert "deepspeed" in planned(name, **options)[1]
    assert "deepspeed" not in planned(name)[1]


@pytest.mark.parametrize("flow", ["dpo", "grpo"])
def test_a_role_plans_for_every_rank_that_it_starts(flow):
    options = {"model": TINY, "device": "cpu", "gpus": 2}
    assert planned("trl", flow, all_gpus=True, **options)[0].calls["actor_train"].layout.dp == 2
    with pytest.raises(InputError, match="part of the role"):
        planned("trl", flow, all_gpus=True, pin={"gpus": 1}, **options)


def test_a_role_that_runs_the_script_of_another_flow_is_refused():
    role = Role("work", ("python3", "-m", "trl.scripts.dpo"), plan=planned("trl")[0])
    with pytest.raises(SettingError, match="dpo script, and the flow is sft"):
        find_engine("trl").command(role)


@pytest.mark.parametrize(
    ("name", "text", "layout", "options"),
    [
        (
            "trl",
            "lora_r: 4\nfsdp: shard_grad_op auto_wrap\noptim: paged_adamw_8bit",
            Layout(dp=8, zero=2, micro_batch=8, recompute="full"),
            {"lora_rank": 0, "optimizer": "adamw_8bit", "dtype": "bf16", "seq_len": 1024},
        ),
        (
            "axolotl",
            "rl: dpo\nbf16: auto\nfsdp_config: {fsdp_activation_checkpointing: true}",
            Layout(dp=8, zero=3, micro_batch=2, recompute="full"),
            {"global_batch": 16, "dtype": "bf16", "seq_len": 512},
        ),
        (
            "llamafactory",
            "quantization_bit: 4\ndeepspeed: {zero_optimization: {stage: 1}}",
            Layout(dp=8, zero=1, micro_batch=8, recompute="full"),
            {"lora_rank": 8, "qlora": True, "sharding": "deepspeed", "seq_len": 2048},
        ),
    ],
)
def test_a_users_file_is_read_with_the_tools_own_defaults(name, text, layout, options):
    read = find_engine(name).read(["own.yaml"], {"own.yaml": text}, job(flow="sft"))
    call = build_flow(read).calls[-1]
    assert read.pin(call).layout_on(8) == layout
    assert {key: getattr(call, key) for key in options} == options


def test_on_cpus_no_plan_relies_on_fsdp():
    tiny = {"model": TINY, "device": "cpu"}
    assert "fsdp" not in planned("trl", gpus=2, **tiny)[1]
    assert "deepspeed" in planned("trl", gpus=2, pin={"zero": 3}, **tiny)[1]


@pytest.mark.parametrize("name", HUGGING_FACE[1:])
def test_the_export_builds_on_a_users_files(name, tmp_path):
    zero = {"stage": 3, "sub_group_size": 1000}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    (tmp_path / "own.yaml").write_text("deepspeed: ds.json\nsave_strategy: 'no'\nseed: 1\n")
    settings = {"config": "own.yaml", "seed": 2}
    _, found = planned(name, settings=settings, workdir=tmp_path)
    assert zero.items() <= found["deepspeed"]["zero_optimization"].items()
    assert (found["save_strategy"], found["seed"]) == ("no", 2)


@pytest.mark.parametrize("name", HUGGING_FACE[1:])
def test_a_yaml_file_among_the_arguments_is_refused(name):
    role = Role("work", ("python3", "train.py", "--config", "own.yaml"), plan=planned(name)[0])
    with pytest.raises(SettingError, match="would compete"):
        find_engine(name).command(role)


def test_data_sets_that_no_flag_can_hold_reach_trl_in_a_file():
    datasets = [{"path": "a", "split": "train"}]
    export = find_engine("trl").export(planned("trl")[0], {"datasets": datasets})
    assert "- path: a\n" in export.files["trl.yaml"] and "--config" in export.args


def test_axolotl_keeps_a_users_plugins_and_never_gets_two_fused_losses():
    liger = "axolotl.integrations.liger.LigerPlugin"
    assert planned("axolotl", settings={"plugins": ["mine"]})[1]["plugins"] == ["mine", liger]
    cut = ["axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"]
    plan, found = planned("axolotl", settings={"plugins": cut})
    assert found["plugins"] == cut and plan.flow.calls[0].fused_loss
    assert not found["liger_fused_linear_cross_entropy"]


def test_accelerate_turns_the_exported_file_into_the_exported_variables(tmp_path):
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser
    from accelerate.utils.launch import prepare_extend_env_parallelism_config

    plan, _ = planned("trl", gpus=16, pin={"dp": 16, "zero": 3, "fsdp_group": 8})
    export = find_engine("trl").export(plan)
    export.write(tmp_path)
    words = ["--config_file", str(tmp_path / "accelerate.yaml"), "train.py"]
    args, *_ = _validate_launch_command(launch_command_parser().parse_args(words))
    assert (args.num_processes, args.use_fsdp, args.use_parallelism_config) == (16, True, True)
    mesh = {name: value for name, value in export.env.items() if "PARALLELISM" in name}
    assert (
        len(mesh) == 3 and mesh.items() <= prepare_extend_env_parallelism_config(args, {}).items()
    )


def test_packing_keeps_the_meaning_of_the_batch():
    assert planned("trl", packing=True)[1]["packing"] is True
    _, found = planned("trl", packing=True, batch=Batch(seq_len=2048, mean_seq_len=300))
    assert (found["packing"], found["padding_free"]) == (False, True)


def test_the_reference_costs_what_the_tool_loads():
    def held(name, **options):
        plan, _ = planned(name, "dpo", pin={"zero": 0}, **options)
        return plan.calls["reference_score"].static_bytes

    assert held("trl") == pytest.approx(2 * held("llamafactory"))
    assert held("trl", lora_rank=8) == 0


def test_hybrid_groups_reduce_after_every_micro_batch():
    def step_s(passes):
        pin = {"dp": 16, "zero": 3, "fsdp_group": 8, "micro_batch": 1, "recompute": "none"}
        wanted = job("qwen3-1.7b", "sft", 16, pins={"train": Pin(**pin)})
        slow = replace(wanted.cluster, network_gbps=10)
        wanted = replace(wanted, cluster=slow, batch=Batch(global_batch=16 * passes))
        return Request(wanted, "trl", use_cache=False).plan().iteration_s

    assert step_s(4) == pytest.approx(4 * step_s(1), rel=0.05)


def test_grpo_generates_with_vllm_unless_the_settings_say_otherwise():
    fast, found = planned("trl", "grpo")
    assert found["use_vllm"] and found["vllm_enable_sleep_mode"] and found["beta"] > 0
    slow, found = planned("trl", "grpo", {"use_vllm": False, "beta": 0})
    assert "vllm_mode" not in found and "reference_score" not in slow.calls
    assert slow.iteration_s > 2 * fast.iteration_s


@pytest.mark.parametrize(
    ("name", "flow", "options", "rule"),
    [
        ("trl", "sft", {"sharding": "fsdp", "offload_optimizer": True}, "optimizer alone"),
        ("trl", "sft", {"sharding": "fsdp", "pin": {"zero": 1}}, "DeepSpeed can"),
        ("trl", "sft", {"offload_optimizer": True, "optimizer": "adamw_8bit"}, "only AdamW"),
        ("trl", "sft", {"optimizer": "muon"}, "muon"),
        ("trainer", "sft", {"optimizer": "muon"}, "muon"),
        ("trl", "sft", {"fused_loss": False}, "always"),
        ("trl", "dpo", {"pin": {"micro_batch": 1}}, "must be even"),
        ("trl", "dpo", {"packing": True}, "cannot pack"),
        ("trl", "grpo", {"batch": Batch(samples_per_prompt=1)}, "2 or more"),
        ("axolotl", "sft", {"fused_loss": True, "pin": {"tp": 2}}, "Liger"),
        ("axolotl", "sft", {"optimizer": "muon", "sharding": "deepspeed"}, "Muon"),
        ("axolotl", "sft", {"offload_activations": True, "recompute": "none"}, "recompute full"),
        ("llamafactory", "dpo", {"fused_loss": True}, "all logits"),
    ],
    ids=str,
)
def test_what_a_tool_cannot_combine_is_refused_with_its_rule(name, flow, options, rule):
    with pytest.raises((InputError, MeshwrightError), match=rule):
        planned(name, flow, **options)
