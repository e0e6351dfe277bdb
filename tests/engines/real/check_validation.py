"""Random exports before the engines' own validation. `make check-engines` runs this."""

import os
import random
from itertools import count, islice
from pathlib import Path

import pytest
from engines.asking import ask, assert_accepted
from engines.cases import RL, by_hand, job
from engines.megatron_cases import tuned_plan
from engines.varied import varied_plan

from meshwright.engines import find_engine
from meshwright.spec.layout import Layout

ROOT = Path(__file__).parents[3]
CASES = int(os.environ.get("MESHWRIGHT_ENGINE_CASES", "200"))
AWKWARD = ["1e3", "no", "a b,c=[d]", 'it\'s "x"', "back\\", "a\\'b", "é: #", ""]


# These two are on no package index, so a variable names a checkout of each.
CHECKOUTS = {"slime": "MESHWRIGHT_SLIME", "nemo-rl": "MESHWRIGHT_NEMO_RL"}


def python(name):
    if name in CHECKOUTS and CHECKOUTS[name] not in os.environ:
        pytest.skip(f"set {CHECKOUTS[name]} to a checkout of {name} {find_engine(name).version}")
    return ROOT / (".venv-maxtext" if name == "maxtext" else ".venv-engines") / "bin/python"


def can_be_asked(name, plan):
    """Leave out what needs a GPU library, or a config function of the user's, even to validate."""
    call = plan.flow.calls[0]
    if name == "torchtitan":
        return call.dtype != "fp8" and "--config" in find_engine(name).export(plan).args
    return not (name == "megatron" and call.dtype == "fp8" and call.model.experts)


def plans_for(name, cases):
    drawn = (varied_plan(name, random.Random(seed))[1] for seed in count())
    return [*islice((plan for plan in drawn if can_be_asked(name, plan)), cases)]


@pytest.fixture
def settings(name, tmp_path):
    """Return, for a plan, the least that a user would add."""
    (tmp_path / "config.json").write_text(
        '{"model_type": "llama", "architectures": ["LlamaForCausalLM"]}'
    )

    def of(plan):
        if name == "megatron":
            data = {"mock_data": True, "tokenizer_type": "NullTokenizer"}
            # Both fusions are kernels of Transformer Engine.
            unfused = {"no_rope_fusion": True, "moe_permute_fusion": False}
            return {"train_iters": 10, "lr": 1e-4, **unfused, **data}
        if name == "maxtext":
            return {"steps": 5, "skip_jax_distributed_system": True}
        if name == "slime":
            paths = dict.fromkeys(("hf_checkpoint", "ref_load"), str(tmp_path))
            return paths | {"num_rollout": 1, "no_rope_fusion": True}
        own = {}
        if name == "verl" and "ppo" in plan.flow.name:
            own["critic.model"] = {"path": str(tmp_path), "+load_tokenizer": False}
        if name == "verl" and plan.flow.call("actor_train").lora_rank:
            # With vLLM, verl imports it to check the rank.
            own["actor_rollout_ref.rollout.name"] = "sglang"
        return own

    return of


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", ["megatron", "torchtitan", "maxtext", *RL])
def test_the_engine_accepts_each_export_and_reads_the_planned_layout(name, settings, tmp_path):
    plans = plans_for(name, CASES)
    assert {plan.flow.name for plan in plans} == set(find_engine(name).flows)
    assert {plan.flow.regime for plan in plans} == (set(find_engine(name).regimes) or {None})
    assert any(plan.flow.calls[0].model.experts for plan in plans)
    assert_accepted(plans, ask(python(name), name, plans, settings, tmp_path))


@pytest.mark.parametrize("name", ["megatron"])
def test_megatron_accepts_uneven_chunks_and_its_options(name, settings, tmp_path):
    plans = [tuned_plan(random.Random(seed)) for seed in range(CASES)]
    assert_accepted(plans, ask(python(name), name, plans, settings, tmp_path))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("megatron", lambda case: {"args": [*case["args"], "--global-batch-size", "0"]}),
        ("torchtitan", lambda case: {"gpus": case["gpus"] + 1}),
        ("verl", lambda case: {"args": [*case["args"], "actor_rollout_ref.actor.loss_agg_mode=x"]}),
        ("slime", lambda case: {"args": [*case["args"], "--sglang-no-such-flag"]}),
        ("areal", lambda case: {"args": [*case["args"], "++actor.no_such_key=1"]}),
        ("nemo-rl", lambda case: {"args": [*case["args"], "policy.train_micro_batch_size=x"]}),
        ("maxtext", lambda case: {"gpus_per_node": 1, "gpus": 7}),
    ],
)
def test_the_validation_does_refuse_what_is_wrong(name, change, settings, tmp_path):
    answers = ask(
        python(name), name, plans_for(name, 5), settings, tmp_path, lambda case: case | change(case)
    )
    assert all("refused" in answer for answer in answers)


@pytest.mark.parametrize(("name", "key"), [("verl", "data.prompt_key"), ("maxtext", "hf_data_dir")])
def test_text_reaches_the_engine_as_written(name, key, settings, tmp_path):
    texts = iter(AWKWARD)
    plans = plans_for(name, len(AWKWARD))
    answers = ask(
        python(name),
        name,
        plans,
        lambda plan: settings(plan) | {key: next(texts)},
        tmp_path,
        lambda case: case | {"echo": key},
    )
    assert [answer.get("understood") or "" for answer in answers] == AWKWARD


SFT = {"sft": True, "create_attention_mask_in_dataloader": False}
DELAYED = {"fp8_amax_history_len": 1024, "fp8_amax_compute_algo": "max"}
YARN = {"yarn_original_max_position_embeddings": 32768, "rotary_scaling_factor": 4}
SMALL_STATES = job(grad_dtype="bf16", optimizer_dtype="bf16")
EXPECTED = {
    "megatron": [
        (job("qwen3-30b-a3b", "sft"), SFT | {"moe_aux_loss_coeff": 0.001}),
        (job("mixtral-8x7b"), {"moe_aux_loss_coeff": 0.02, "padded_vocab_size": 32000}),
        (job("deepseek-v3"), {"moe_router_load_balancing_type": "seq_aux_loss"}),
        (job("deepseek-r1-qwen3-8b"), YARN | {"position_embedding_type": "yarn"}),
        (job(dtype="fp8", fp8_recipe="delayed"), DELAYED | {"fp8_param_gather": True}),
        (SMALL_STATES, {"accumulate_allreduce_grads_in_fp32": False}),
    ],
    "maxtext": [
        (job("mixtral-8x7b"), {"load_balance_loss_weight": 0.02}),
        (job("kimi-k2"), {"beta_fast": 1, "rope_factor": 32, "routed_bias_update_rate": 0.001}),
        (job("deepseek-v3"), {"n_routing_groups": 8, "max_position_embeddings": 163840}),
    ],
}


@pytest.mark.parametrize("name", EXPECTED)
def test_the_engine_trains_the_model_that_was_asked_for(name, settings, tmp_path):
    layout = Layout(dp=8, zero=1 if name == "megatron" else 3)
    plans = [by_hand(name, wanted, {"*": layout}) for wanted, _ in EXPECTED[name]]
    shown = iter(list(values) for _, values in EXPECTED[name])
    answers = ask(
        python(name), name, plans, settings, tmp_path, lambda case: case | {"show": next(shown)}
    )
    assert answers == [{"understood": values} for _, values in EXPECTED[name]]
