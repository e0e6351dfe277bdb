"""Phases and lengths in the logs of RL engines, written from the engines' sources."""

import json
import random

import pytest
from click.testing import CliRunner
from measure.sample_logs import clock, megatron_log, nemo_rl, summary, swift
from pytest import approx

from meshwright.cli.report import command
from meshwright.measure.dialect import Field
from meshwright.measure.phases import MAIN_PHASES

VERL_LENGTHS = (
    "response_length/mean:300.0 - response_length/max:1024.0 - response_length/clip_ratio:0.25 - "
    "response_length_non_aborted/mean:9.0 - prompt_length/mean:100.0 - "
    "timing_s/agent_loop/slowest/response_length:7 - timing_per_token_ms/gen:9.0"
)


def verl(step, step_s, more="", **timers):
    timing = " - ".join(f"timing_s/{name}:{time}" for name, time in timers.items())
    return (
        f"step:{step} - {VERL_LENGTHS} - {timing} - timing_s/step:{step_s}{more} - "
        f"perf/total_num_tokens:25600 - perf/throughput:{25600 / step_s / 8}\n"
    )


def slime_generation(step, seconds):
    return f"perf {step}: {{'rollout/response_len/mean': 300.0, 'perf/rollout_time': {seconds}}}\n"


def slime_training(step, wait_s, save=""):
    return (
        f"rollout {step}: {{'rollout/response_lengths': 300.0, 'rollout/total_lengths': 400.0}}\n"
        f"perf {step}: {{'perf/update_weights_time': 2.0, {save}'perf/train_wait_time': {wait_s}, "
        "'perf/ref_log_probs_time': 1.0, 'perf/log_probs_time': 3.0, 'perf/actor_train_time': 8.0, "
        "'perf/train_time': 12.0, 'perf/actor_train_tok_per_s': 3200.0, "
        f"'perf/step_time': {wait_s + 12}}}\n"
    )


def main_phases(found):
    return [found.phases[name] for name in MAIN_PHASES]


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("seed", range(3))
def test_verl_steps_leave_out_pauses_whether_or_not_its_timer_holds_them(inside, every, seed):
    draw, text, net, paused = random.Random(seed).uniform, "", [], 0
    for step in range(1, 13):
        timers = {"gen": draw(20, 90), "old_log_prob": draw(3, 9), "update_actor": draw(9, 30)}
        net.append(sum(timers.values()) + draw(0, 0.5))
        pauses = {} if step % every else {"testing": draw(5, 200), "save_checkpoint": draw(1, 9)}
        paused += sum(pauses.values())
        text += verl(step, net[-1] + inside * sum(pauses.values()), **timers, **pauses)
    found = summary(text)
    assert found.mean_step_s == approx(sum(net) / 12)
    assert found.gross_step_s == approx((sum(net) + inside * paused) / 12)
    assert sum(found.pauses.values()) == approx(paused)
    assert (found.global_batch, found.gpus, found.bottleneck) == (64, 8, "generate")


def test_verls_generation_holds_the_sync_until_that_has_its_own_timer():
    common = {"gen": 10, "gen_max": 2, "old_log_prob": 3, "ref": 4, "update_actor": 20}
    old = summary(verl(1, 40, generate_sequences=7, reshard=2.5, **common))
    assert main_phases(old) == [12, 3, 4, 20, 2.5] and old.generate_includes_sync
    new = summary(verl(1, 42.5, update_weights=2.5, **common))
    assert main_phases(new) == [12, 3, 4, 20, 2.5] and not new.generate_includes_sync
    assert old.phases["other_s"] == new.phases["other_s"] == 1
    assert new.lengths == {
        "mean_prompt_len": 100,
        "mean_response_len": 300,
        "max_response_len": 1024,
        "clip_ratio": 0.25,
    }


@pytest.mark.parametrize(
    "timers", [{"gen": 1, "generate_async": 18}, {"wait_prev_gen": 1, "generate_sequences": 18}]
)
def test_verl_one_step_off(timers):
    found = summary(verl(1, 19, sync_rollout_weights=2, update_actor=16, **timers))
    assert main_phases(found) == [18, None, None, 16, 2]
    assert (found.phases["wait_s"], found.phases["other_s"], found.bottleneck) == (1, 0, "train")


def test_verl_fully_asynchronous_logs_its_sync_after_the_step():
    text = "".join(
        verl(n, 30, " - fully_async/count/current_param_version:1", gen=10, update_actor=20)
        + f"step:{n} - timing_s/timing_s/wait_last_valid:0.0 - timing_s/timing_s/param_sync:2.0\n"
        for n in (1, 2, 3)
    )
    found = summary(text)
    assert (found.steps, found.mean_step_s, found.gpus) == (3, 32, 8)
    assert (found.phases["wait_s"], found.phases["sync_s"], found.bottleneck) == (10, 2, "generate")


def test_slime_leaves_out_saving_and_its_untimed_evaluation():
    text = slime_generation(0, 60) + slime_training(0, 63)
    text += "eval 0: {'eval/aime': 0.5}\n" + slime_generation(1, 60) + slime_training(1, 63 + 46)
    text += slime_generation(2, 60) + slime_training(2, 63 + 20, "'perf/save_model_time': 20.0, ")
    text += slime_generation(3, 60) + slime_training(3, 63)
    found = summary(text)
    assert (found.mean_step_s, found.pauses) == (75, {"validation_s": 46, "save_s": 20})
    assert main_phases(found) == [60, 3, 1, 8, 2] and "wait_s" not in found.phases
    assert (found.global_batch, found.lengths["mean_prompt_len"]) == (64, 100)


def test_slime_generating_a_step_ahead_is_no_restart():
    text = "".join(slime_generation(n + 1, 30) + slime_training(n, 20) for n in range(5))
    found = summary(slime_generation(0, 30) + text)
    assert (found.steps, found.restarts, found.bottleneck) == (5, 0, "generate")
    assert (found.phases["generate_s"], found.phases["wait_s"]) == (30, 18)


def test_slime_without_the_rollouts_line_still_shows_the_wait():
    found = summary(slime_training(4, 86))
    assert (found.phases["wait_s"], found.bottleneck) == (84, "generate")


def test_nemo_rl_over_two_epochs():
    timers = (
        "  • generation: 30.00s (1%)\n  • policy_training: 10.00s (1%)\n"
        "  • policy_and_reference_logprobs: 5.00s (1%)\n  • training_prep: 0.50s (1%)\n"
        "  • prepare_for_generation/total: 4.00s (1%)\n  • logprob_inference_prep: 0.25s (1%)\n"
        "  • prepare_for_generation/transfer_and_update_weights: 3.00s (1%)\n"
        "  • Mean Total Tokens per Sample: 400.00\n"
        "    - E2E (Tokens/sec/gpu): {0:.2f}\n    - E2E (Tokens/sec): {1:.2f}\n"
    )
    text = " 'max_num_steps': 1000,\n    • Total validation time: 70.00s\n"
    for epoch in (1, 2):
        text += f"{'=' * 25} Epoch {epoch}/2 {'=' * 25}\n"
        text += "".join(nemo_rl(n, 50, timers.format(64, 512), total=3) for n in (1, 2))
        paused = timers.format(32, 256) + "  • checkpointing: 20.00s (1%)\n"
        text += nemo_rl(3, 100, paused, "    • Total validation time: 30.00s\n", total=3)
    found = summary(text)
    assert (found.steps, found.last_step, found.restarts, found.incomplete) == (6, 6, 0, None)
    assert (found.mean_step_s, found.gpus, found.global_batch) == (50, 8, 64)
    assert main_phases(found) == [30, 5, None, 10, 4] and found.logprob_includes_reference
    assert (found.phases["offload_s"], found.lengths["mean_prompt_len"]) == (0.75, 100)


def test_areal_leaves_out_what_its_timestamps_hold_of_evaluation():
    text, now = "", 0
    for step in range(1, 9):
        eval_s = 40.0 if step % 4 == 0 else 1e-4
        now += 10 + eval_s
        text += (
            f"20260101-{clock(now)} INFO: Epoch 1/1 Step {step}/8 Train step {step}/8 done.\n"
            f"│ timeperf/rollout │ 5.0000e-01 │ timeperf/eval │ {eval_s:.4e} │\n"
            "│ timeperf/train_step │ 6.0000e+00 │ ppo_actor/seq_len/avg │ 4.0000e+02 │\n"
            "│ timeperf/recompute_logp │ 2.0000e+00 │ ppo_actor/prompt_len/avg │ 1.0000e+02 │\n"
            "│ timeperf/update_weights │ 1.0000e+00 │ ppo_actor/correct_seq_len/avg │ 7.0e+00 │\n"
        )
    found = summary(text)
    assert found.mean_step_s == approx(10, abs=0.01) and found.bottleneck == "train"
    assert main_phases(found) == [0.5, 2, None, 6, 1] and found.lengths["mean_response_len"] == 300


def test_trl_gives_lengths_and_no_phases():
    found = summary(
        "".join(
            f"{{'loss': '0.{n}', 'completions/mean_length': '300', 'completions/max_length': '512',"
            " 'completions/clipped_ratio': '0.5', 'clip_ratio': '0.01', 'rewards/f/mean': '9', "
            f"'reward': '0.5', 'step_time': '7.5', 'epoch': '0.{n}'}}\n"
            for n in (1, 2)
        )
    )
    assert (found.mean_step_s, found.last_reward, found.phases) == (7.5, 0.5, {})
    assert list(found.lengths.values()) == [300, 512, 0.5]


def test_swift_times_an_excerpt_across_a_day_and_an_evaluation():
    text = swift(70, 86300, 70 / 86300) + swift(75, 86735) + "{'eval_runtime': 65.0, 'epoch': 1}\n"
    found = summary(text + swift(80, 86735 + 500) + swift(85, 86735 + 935))
    assert (found.first_step, found.timed_steps, found.mean_step_s) == (70, 3, 87)


def test_a_fields_prefix_is_part_of_every_match():
    prefixes = {"abc:#": "abc:", "abc?#": "ab", "a#|b#": "", "a(?:b|c)#": "a", r"ab\s*#": "ab"}
    assert {pattern: Field("x", pattern).prefix for pattern in prefixes} == prefixes


def report(tmp_path, text, *options):
    (tmp_path / "job.log").write_text(text)
    result = CliRunner().invoke(command, [str(tmp_path / "job.log"), *map(str, options)])
    assert result.exit_code == 0, result.output
    return result.output


def test_text_json_and_page(tmp_path):
    text = "".join(verl(n, 50, gen=40, update_actor=10) for n in range(1, 5))
    page = tmp_path / "page.html"
    shown = report(tmp_path, text, "--html", page)
    for place in (shown, page.read_text()):
        assert "The bottleneck is generation, with 80% of the step." in place
        assert "3.4 times the mean" in place and "25% of the responses" in place
    assert "Lengths, in tokens" in page.read_text()
    assert json.loads(report(tmp_path, text, "--json"))["phases"]["reference_s"] is None
    assert "generate_s" in report(tmp_path, text, "--csv", "-")


def test_one_step_draws_no_chart_and_training_has_no_phases(tmp_path):
    assert "<svg" not in report(tmp_path, verl(1, 50, gen=40, update_actor=10), "--html", "-")
    assert "phase" not in report(tmp_path, megatron_log([100] * 5), "--html", "-").lower()
