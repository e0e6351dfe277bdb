"""Calibrating on an engine's own log: on its settings, its phases and its lengths."""

import pytest
from measure.sample_logs import OOM, megatron_log, memory
from pytest import approx

from meshwright import calibrate_from, read_job
from meshwright.base.errors import InputError
from meshwright.experiments.calibration.logged_runs import with_measured_lengths
from meshwright.measure.metrics import Summary

VERL = (
    "+ python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo data.train_batch_size=256 "
    "data.max_prompt_length=512 data.max_response_length=2048 trainer.n_gpus_per_node=8 "
    "trainer.nnodes=1 actor_rollout_ref.model.path=Qwen/Qwen3-8B actor_rollout_ref.rollout.n=4 "
    "actor_rollout_ref.actor.ppo_mini_batch_size=256 actor_rollout_ref.actor.use_dynamic_bsz=True\n"
)
ARGUMENTS = {
    "num_layers": 24,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "seq_length": 2048,
    "micro_batch_size": 2,
    "global_batch_size": 64,
    "world_size": 8,
    "bf16": True,
    "padded_vocab_size": 50304,
}
MEGATRON = "--- arguments ---\n" + "".join(f"  {k} ...... {v}\n" for k, v in ARGUMENTS.items())


def verl_steps(phases):
    timers = {"gen": "generate_s", "old_log_prob": "logprob_s", "update_actor": "train_s"}
    timers["update_weights"] = "sync_s"
    timing = " - ".join(f"timing_s/{name}:{phases[key]}" for name, key in timers.items())
    step_s = sum(phases[key] for key in timers.values())
    return "".join(
        f"step:{n} - response_length/mean:600.0 - prompt_length/mean:100.0 - {timing} - "
        + (
            f"timing_s/testing:500.0 - timing_s/step:{step_s + 500}"
            if n == 3
            else f"timing_s/step:{step_s}"
        )
        + " - actor/lr:0.1\n"
        for n in range(1, 5)
    )


def test_each_phase_is_learned_apart(tmp_path):
    log = tmp_path / "job.out"

    def phases(profile=None):
        return read_job(log, device="h100", profile=profile).estimate()[0].step.phases

    log.write_text(
        VERL + verl_steps(dict.fromkeys(("generate_s", "logprob_s", "train_s", "sync_s"), 1))
    )
    measured = {**phases()}
    measured["generate_s"] *= 1.5
    measured["train_s"] *= 0.8
    log.write_text(VERL + verl_steps(measured))
    found = phases(calibrate_from([log], device="h100").profile)
    for name in ("generate_s", "logprob_s", "train_s"):
        assert found[name] == approx(measured[name], rel=0.07)
    with pytest.raises(InputError, match="does not show its kind of GPU"):
        calibrate_from([log])


def test_a_megatron_log_and_one_that_ran_out_of_memory(tmp_path):
    log, dead, empty = (tmp_path / name for name in ("train.txt", "dead.log", "empty.log"))

    def step_s(profile=None):
        return sum(read_job(log, device="h100", profile=profile).estimate()[0].time_parts.values())

    log.write_text(MEGATRON)
    measured_s = 1.4 * step_s()
    log.write_text(MEGATRON + megatron_log([1000 * measured_s] * 6, batch=64) + memory(40_000))
    dead.write_text(MEGATRON.replace("size ...... 2\n", "size ...... 8\n") + OOM)
    empty.write_text(MEGATRON)
    notices = []
    found = calibrate_from([log, dead, empty], None, notices.append, device="h100")
    assert step_s(found.profile) == approx(measured_s, rel=0.1)
    assert found.profile.runs == 2 and "empty.log: it has no timed step" in notices[0]


def test_a_logs_flags_are_refused_without_a_log(tmp_path):
    table = tmp_path / "runs.txt"
    table.write_text("model,device,gpus,seq_len,global_batch,step_s\nqwen3-1.7b,h100,8,2048,64,1\n")
    assert calibrate_from([table]).profile.runs == 1
    with pytest.raises(InputError, match="--device is for logs"):
        calibrate_from([table], device="h100")


def test_a_planned_flow_takes_the_measured_lengths(tmp_path):
    (tmp_path / "job.log").write_text(VERL)
    lengths = {"mean_prompt_len": 99.6, "mean_response_len": 2100.0}
    flow = with_measured_lengths(read_job(tmp_path / "job.log").flow, Summary(lengths=lengths))
    assert {call.mean_tokens for call in flow.calls} == {100 + 2048}
