"""What torchtitan and DeepSpeed make of the options of FSDP and ZeRO training."""

import json
from dataclasses import replace

import pytest
from engines.cases import by_hand, job
from engines.readers import assignments, flags

from meshwright.base.errors import InputError
from meshwright.engines import Role, find_engine
from meshwright.plan.planner import plan_job
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Batch, Pin
from meshwright.spec.layout import Layout
from meshwright.spec.shapes import reshape

SHARDED = Layout(dp=8, zero=3)
LLAMA = "llama-3.1-8b"


def exported(name, wanted, layout=SHARDED):
    return find_engine(name).export(by_hand(name, wanted, {"*": layout}))


def titan(wanted, layout=SHARDED):
    return flags(exported("torchtitan", wanted, layout).args[:-1])


def test_torchtitan_gets_the_compiler_and_the_chunked_loss_that_its_plans_count_on():
    usual = titan(job(LLAMA))
    assert usual["compile.enable"] is True and usual["loss.num_chunks"] == 8
    plain = titan(job(LLAMA, compile=False, fused_loss=False))
    assert "compile.no_enable" in plain and plain["loss.num_chunks"] == 1
    assert titan(job(LLAMA, batch=Batch(seq_len=1001)))["loss.num_chunks"] == 1


def test_a_plan_that_leaves_compiling_open_is_priced_and_exported_compiled():
    plan = by_hand("torchtitan", job(LLAMA), {"*": SHARDED})
    stored = replace(plan, flow=build_flow(job(LLAMA)))
    assert flags(find_engine("torchtitan").export(stored).args[:-1])["compile.enable"] is True


def test_torchtitans_shard_degree_leaves_out_the_context_parallel_ranks():
    found = titan(job(LLAMA, gpus=64), Layout(dp=32, cp=2, zero=3, fsdp_group=8))
    degrees = [found[f"parallelism.data_parallel_{kind}_degree"] for kind in ("replicate", "shard")]
    assert degrees == [8, 4]


@pytest.mark.parametrize("name", ["llama-3.1-70b", "qwen3-0.6b", "qwen3-32b", "gpt-oss-120b"])
def test_torchtitans_own_config_is_chosen_for_the_model_that_it_builds(name):
    assert titan(job(name))["config"] == name.replace("-3.1", "3").replace("-", "_").replace(
        ".", "_"
    )


@pytest.mark.parametrize(
    ("wanted", "reason"),
    [
        (replace(job(), model=reshape(resolve_model(LLAMA), {"ffn": 8192})), "must build"),
        (job("llama-3-8b"), "the scaling factor 8"),
        (job("qwen3-14b", batch=Batch(seq_len=65536)), "ends at 40960 tokens"),
        (job(LLAMA, optimizer="muon"), "DistMuon"),
    ],
)
def test_and_for_no_other(wanted, reason):
    export = exported("torchtitan", wanted)
    assert "--config" not in export.args and reason in " ".join(export.notes)


def test_torchtitan_saves_checkpoints_in_the_run_unless_told_where(tmp_path):
    def arguments(**settings):
        plan = by_hand("torchtitan", job(LLAMA), {"*": SHARDED})
        role = Role("r", plan=plan, folder=tmp_path, settings=settings)
        return flags(find_engine("torchtitan").command(role).argv[3:-1])

    assert arguments()["checkpoint.folder"] == str(tmp_path / "checkpoints")
    own = arguments(dump_folder="mine")
    assert own["checkpoint.enable"] is True and "checkpoint.folder" not in own


def test_deepspeed_offloads_parameters_with_the_optimizer():
    export = exported("deepspeed", job(offload_parameters=True))
    zero = json.loads(export.files["deepspeed.json"])["zero_optimization"]
    assert (
        zero["offload_param"] == zero["offload_optimizer"] == {"device": "cpu", "pin_memory": True}
    )


def test_deepspeed_names_muon_and_leaves_to_the_script_what_it_cannot_set():
    export = exported("deepspeed", job(optimizer="muon", fused_loss=True))
    config = json.loads(export.files["deepspeed.json"])
    assert (
        config["optimizer"]["type"] == "Muon" and not config["zero_optimization"]["reduce_scatter"]
    )
    assert "fused linear cross-entropy" in " ".join(export.notes)
    assert not find_engine("deepspeed").prepare(job()).fused_loss


def test_verl_packs_by_the_token_budget():
    wanted = job(flow="grpo", without=("reward", "reference"), token_budget=8192, fused_loss=True)
    plan = by_hand("verl", wanted, {"*": SHARDED, "actor_generate": Layout(dp=8)})
    found = assignments(find_engine("verl").export(plan).args)
    names = ("actor.use_dynamic_bsz", "actor.ppo_max_token_len_per_gpu", "model.use_fused_kernels")
    assert [found[f"actor_rollout_ref.{name}"] for name in names] == [True, 8192, True]


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("deepspeed", {"optimizer": "adamw_8bit", "offload_optimizer": True}, "its own AdamW"),
        ("deepspeed", {"token_budget": 8192}, "apply token_budget"),
        ("deepspeed", {"pins": {"*": Pin(fsdp_group=4)}}, "no hybrid sharding"),
        ("torchtitan", {"optimizer": "adamw_8bit"}, "step with adamw_8bit"),
        ("torchtitan", {"packing": False}, "packs documents"),
        ("torchtitan", {"offload_activations": True}, "apply offload_activations"),
        ("torchtitan", {"tp_overlap": True, "compile": False}, "without compiling"),
        ("torchtitan", {"fused_loss": True, "batch": Batch(seq_len=1001)}, "multiple of 8"),
        ("train", {"batch": Batch(mean_seq_len=100)}, "whole sequences"),
        ("train", {"fused_loss": True}, "apply fused_loss"),
        ("train", {"optimizer": "muon"}, "apply optimizer muon"),
        ("train", {"pins": {"*": Pin(fsdp_group=4)}}, "no hybrid sharding"),
    ],
)
def test_an_engine_refuses_what_it_cannot_do_with_its_rule(name, options, words):
    engine = find_engine(name)
    wanted = engine.prepare(job(LLAMA, **options))
    with pytest.raises(InputError, match=words):
        plan_job(wanted, space=engine.space(build_flow(wanted), wanted.cluster), use_cache=False)
