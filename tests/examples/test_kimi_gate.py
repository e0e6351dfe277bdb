"""The full recipe runs on stand-ins for its repositories, its model folder and the toolkit."""

import json
import re
import shutil
from pathlib import Path

import pytest
from assets.repositories import commit, contents
from beds.bed import wait_until
from examples.using import call, document, log, refusal, rehearsal, role, run
from recipe.writing import write

MODEL = "mindspeed_mm/fsdp/models/kimik2_5"
CONFIG = """{"text_config": {"num_hidden_layers":61,"n_routed_experts" : 385},
"vision_config": {"vt_num_hidden_layers": 27}}"""
# A shell script takes the place of `python3 -m ...`, since eight Pythons a run would be slow.
TRAINER = f"""#!/bin/sh
root=$(echo "$PYTHONPATH" | cut -d: -f2)
echo "$(cat "$(echo "$PYTHONPATH" | cut -d: -f1)/mindspeed/version") $TOOLKIT $NON_MEGATRON" \\
    "$ASCEND_RT_VISIBLE_DEVICES $WORLD_SIZE"
[ $RANK = 7 ] || exit 0
cp "$root/{MODEL}/config.json" "$MESHWRIGHT_RUN_DIR/seen.json"
echo $MASTER_PORT > "$MESHWRIGHT_RUN_DIR/port"
step=0
for ms in $TIMES; do
    step=$((step + 1))
    echo " [2027-01-01 10:00:0$step] iteration $step/ 5 | consumed samples: $((step * 8)) |" \\
        "elapsed time per iteration (ms): $ms | global batch size: 8 | loss: $LOSS |"
done
eval "$THEN"
"""
USUAL = {"TIMES": "6125.3 1149.7 689.6 670.6 696.7", "LOSS": "8.5E+00", "THEN": ""}


@pytest.fixture
def gated(home, local, tmp_path):
    """Return a function that runs the full recipe."""
    site = tmp_path / "site"
    own = "tests/st/run_configs/finetune_kimik2_5/kimik2_5_config.yaml"
    plans = "fsdp_plan: {apply_modules: [a]}, ep_plan: {apply_modules: [a]}"
    commit(site / "trainer", {f"{MODEL}/modeling.py": "", own: f"parallel: {{{plans}}}\nseed: 42"})
    commit(site / "mindspeed", {"mindspeed/version": "tip"})
    write("pinned", site / "pinned/mindspeed/version")
    write("export TOOLKIT=cann", site / "set_env.sh")
    write(TRAINER, site / "bin/python3").chmod(0o755)
    for name in ("config.json", "tiktoken.model", "tokenizer_config.json", "model.safetensors"):
        write(CONFIG, site / "kimi" / name)
    assets = {
        "tiktoken": None,
        "mindspeed": {"git": f"{site}/mindspeed", "fallback": [{"path": f"{site}/pinned"}]},
        "kimi": {"hub": None, "path": f"{site}/kimi"},
        "trainer": {"git": None, "path": f"{site}/trainer"},
    }
    words = [f"assets={json.dumps(assets)}", f"source={site}/set_env.sh"]
    env = {"ASCEND_RT_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7", "PYTHONPATH": ""} | USUAL
    local.env |= env | {"PATH": f"{site}/bin:{local.env['PATH']}"}

    def start(*more, status=0, **changes):
        return run(local, "kimi-gate", *words, *more, status=status, env=changes)

    start.site, start.words = site, words
    return start


@pytest.fixture
def baseline(gated):
    gated("gate=null")
    assert call("gate latest --save examples/kimi-baseline.json")[0] == 0


def test_a_dry_run_needs_no_baseline_and_shows_the_settings(home):
    status, out, err = call("run examples/kimi-gate.yaml --dry-run")
    assert status == 0 and "kimi-baseline.json does not exist" in err
    assert "8 processes" in out and "expert_parallel_size: 8" in out
    queued = rehearsal("kimi-gate", "--site slurm-ascend")
    assert "#SBATCH --gres=npu:8" in queued["script"] and role(queued, "train")["gpus"] == 8


def test_a_setting_that_contradicts_the_layout_is_refused_before_any_download(home):
    words = "gate=null roles.train.settings.parallel.expert_parallel_size=4"
    assert "4 contradicts ep 8" in refusal(f"run examples/kimi-gate.yaml --dry-run {words}")


def test_the_model_is_shrunk_in_a_copy_and_measured_after_its_warm_up(gated):
    before = contents(gated.site)
    run_dir, said = gated("gate=null")
    assert log(run_dir, "train.0") == "tip cann true 0,1,2,3,4,5,6,7 8\n"
    assert json.loads((run_dir / "seen.json").read_text()) == {
        "text_config": {"num_hidden_layers": 5, "n_routed_experts": 64},
        "vision_config": {"vt_num_hidden_layers": 5},
    }
    assert "seed: 42" in (run_dir / "files/train/mindspeed.yaml").read_text()
    assets = json.loads((run_dir / "recipe.json").read_text())["assets"]
    copied = {path.name for path in Path(assets["trainer"]["path"], MODEL).iterdir()}
    assert copied == {"config.json", "modeling.py", "tiktoken.model", "tokenizer_config.json"}
    assert "samples/s 11.67" in said and "MFU" in said
    assert contents(gated.site) == before


def test_only_a_whole_sound_run_passes(gated, baseline):
    assert "Gate passed" in gated("gate.min_steps=5")[1]
    for changes, evidence in (
        ({"TIMES": "900 800 799 801 800"}, r"step time +FAIL"),
        ({"LOSS": "nan"}, "nan_loss"),
        ({"TIMES": "690"}, r"steps +FAIL"),
        ({"TIMES": ""}, r"steps +FAIL"),
        ({"TIMES": "690", "THEN": "exit 3"}, "status 3"),
        ({"THEN": "echo 'Segmentation fault in teardown'; exit 139"}, "in teardown"),
    ):
        _, said = gated("gate.min_steps=5", status=1, **changes)
        assert re.search(evidence, said), said
    assert document("report")["steps"] == 5  # A run that failed at its end is still measured.


def test_a_suite_stops_at_its_first_regression(gated, baseline, local, home):
    cases = [{"env.TIMES": times} for times in (USUAL["TIMES"], "900 " * 5, "600 " * 5)]
    words = [*gated.words, "gate.min_steps=5", f"sweep={json.dumps(cases)}", "--stop-on-failure"]
    done = local.mw("sweep", "examples/kimi-gate.yaml", *words, "--json", cwd=home)
    first, second, third = json.loads(done.stdout)["points"]
    assert (done.returncode, first["failure"], second["failure"]["kind"]) == (1, None, "gate")
    assert first["elapsed_s"] > 0 and third["elapsed_s"] is None


def test_a_fallback_is_told_by_the_run_and_by_the_gate(gated, baseline):
    shutil.rmtree(gated.site / "mindspeed")
    assert log(gated("gate.min_steps=5")[0], "train.0").startswith("tip")  # Today's, as cached.
    run_dir, said = gated("gate.min_steps=5", "--refresh")
    assert log(run_dir, "train.0").startswith("pinned")
    assert "fallback" in said and "mindspeed" in said.partition("Gate passed")[2]


def test_a_model_whose_keys_have_moved_is_never_run_at_full_size(gated, local, home):
    write('{"num_hidden_layers": 61}', gated.site / "kimi/config.json")
    done = local.mw("run", "examples/kimi-gate.yaml", *gated.words, "gate=null", cwd=home)
    assert done.returncode and "text_config" in done.stderr and not (home / "runs").exists()


def test_a_killed_run_spoils_neither_the_sources_nor_a_run_beside_it(gated, local, home):
    before, words = contents(gated.site), ["examples/kimi-gate.yaml", *gated.words, "gate=null"]
    with local.start_mw("run", *words, cwd=home, env={"THEN": "exec sleep 300"}) as hung:
        wait_until(lambda: list(home.glob("runs/*/port")))
        gated("gate=null", ASCEND_RT_VISIBLE_DEVICES="8,9,10,11,12,13,14,15")
        hung.kill()
    gated("gate=null")
    assert len(list(home.glob("runs/*/port"))) == 3 and contents(gated.site) == before


@pytest.mark.slow
def test_the_small_one_trains_and_is_gated(home, loopback):
    run(loopback, "small/kimi-gate")
    assert call("gate latest --save baseline.json")[0] == 0
    assert document("report")["steps"] == 20
    assert call("gate latest --baseline baseline.json --loss")[0] == 0
