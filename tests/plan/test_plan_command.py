import json

import pytest
from click.testing import CliRunner
from plan.plan_oracle import optimum, small_table

from meshwright.cli import main
from meshwright.spec.profile import Profile, save_profile

PPO = ("plan", "--model", "llama-3-8b", "--flow", "ppo", "--gpus", "16")


def test_it_prints_the_calls_a_timeline_the_gap_and_the_gain(mw):
    text = mw(*PPO).stdout
    for part in ("Batch: 128 prompts", "critic_train", "|", "Proved optimal", "on all GPUs"):
        assert part in text


def test_a_table_gives_one_json_document(mw, tmp_path):
    table = next(t for t in map(small_table, range(99)) if len(t["calls"]) == 4 and optimum(t))
    (tmp_path / "t.json").write_text(json.dumps(table))
    plan = json.loads(mw("plan", "--table", "t.json", "--time-limit", "5", "--json").stdout)
    assert plan["makespan_us"] == plan["lower_bound_us"] == optimum(table)
    assert plan["optimal"] is True
    assert all({"first_gpu", "dp", "tp", "pp"} <= set(plan["calls"][n]) for n in plan["order"])


def test_a_stored_plan_shows_and_exports_the_same(mw):
    made = mw("plan", "--model", "llama-3-8b", "--engine", "megatron", "--out", "p.json").stdout
    assert "Keeping to megatron costs" in made
    assert "--tensor-model-parallel-size" in made
    loaded = mw("plan", "--load", "p.json").stdout.splitlines()
    assert loaded == [line for line in made.splitlines() if "Keeping to" not in line]


def test_flags_go_on_top_of_a_recipe(mw, tmp_path):
    (tmp_path / "r.yaml").write_text(
        "model: llama-3-8b\ncluster: {device: h100, nodes: 1, gpus_per_node: 8}\n"
        "batch: {global_batch: 64}\nroles: {train: {gpus: all, engine: deepspeed, run: [x]}}\n"
    )
    plan = json.loads(mw("plan", "r.yaml", "cluster.nodes=2", "--seq-len", "512", "--json").stdout)
    assert (plan["calls"]["train"]["gpus"], plan["engine"]) == (16, "deepspeed")
    assert [(c["global_batch"], c["seq_len"]) for c in plan["flow"]["calls"]] == [(64, 512)]


def test_sizes_share_one_batch_and_keep_those_that_do_not_fit(mw):
    args = ("plan", "--model", "llama-3-70b", "--gpus", "8,32,48", "--price", "2")
    none, small, large = json.loads(mw(*args, "--json").stdout)["sizes"]
    assert none["plan"] is None and "needs at least" in none["refusal"]
    assert small["plan"]["flow"] == large["plan"]["flow"]
    assert large["iteration_s"] < small["iteration_s"]
    assert large["money"] == pytest.approx(2 * 48 * large["iteration_s"] / 3600)
    assert "money" in mw(*args, "--html", "sizes.html").stdout


def test_candidates_are_sorted_and_fit(mw):
    plan = json.loads(mw("plan", "--model", "llama-3-8b", "--candidates", "--json").stdout)
    rows = plan["candidates"]["train"]
    assert rows[0] == plan["calls"]["train"]
    assert [row["time_us"] for row in rows] == sorted(row["time_us"] for row in rows)
    assert all(row["static_bytes"] + row["active_bytes"] <= plan["memory_bytes"] for row in rows)


def test_names_stay_text_in_the_page(mw, tmp_path):
    table = next(t for t in map(small_table, range(99)) if len(t["calls"]) == 3 and optimum(t))
    (tmp_path / "t.json").write_text(json.dumps(table).replace("c0", "<script>x</script>"))
    assert mw("plan", "--table", "t.json", "--html", "p.html").returncode == 0
    page = (tmp_path / "p.html").read_text()
    assert "&lt;script&gt;" in page and page.count("<figure") == 2
    assert "<script" not in page and "http" not in page.replace("http-equiv", "")


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        (("--model", "lama-3-70b"), 2, "llama-3-70b"),
        (("--model", "llama-3-8b", "--device", "h1000"), 2, "'h100'"),
        (("--model", "llama-3-8b", "--pin", "tpp=2"), 2, "'tp'"),
        (("--model", "llama-3-8b", "--gpus", "1,024"), 2, "write 1024"),
        (("--table", "t.json", "--gpus", "8"), 2, "no meaning"),
        (("--model", "llama-3-8b", "--flow", "ppo", "--engine", "megatron"), 2, "ppo"),
        (("--model", "llama-3-70b", "--gpus", "4", "--json"), 1, "fewest GPUs that would do"),
    ],
)
def test_refusals(mw, args, status, words):
    done = mw("plan", *args)
    assert done.returncode == status
    assert words in json.loads(done.stdout)["error"] if "--json" in args else not done.stdout
    assert words in done.stderr


def planned(*flags):
    """Run in this process, which is many times quicker."""
    return CliRunner().invoke(main, ["plan", "--model", "llama-3-8b", *map(str, flags)])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--device", "a100", "--dtype", "fp8"), "a100-80gb has no fp8"),
        (("--network-gbps", "nan"), "not a number"),
        (("--price", "nan", "--gpus", "8,16"), "not a number"),
        (("--model", "qwen3-8b"), "both llama-3-8b and qwen3-8b are given as the actor"),
        (("--offload",), "Did you mean --offload-optimizer?"),
        (("cluster.nodes=2",), "KEY=VALUE after a job"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(flags, message):
    done = planned(*flags)
    assert done.exit_code == 2 and message in done.stderr


@pytest.mark.parametrize(("device", "calibrated"), [("h100", True), ("b200", False)])
def test_a_plan_is_calibrated_only_if_the_profile_saw_its_device(tmp_path, device, calibrated):
    save_profile(Profile({"device:h100": {}}), tmp_path / "p.json")
    done = planned("--profile", tmp_path / "p.json", "--device", device, "--json")
    assert json.loads(done.stdout)["calibrated"] is calibrated


@pytest.mark.parametrize("output", ["--out", "--html"])
def test_an_output_never_replaces_an_input(tmp_path, output):
    path, text = tmp_path / "t.json", json.dumps(small_table(0))
    path.write_text(text)
    done = CliRunner().invoke(main, ["plan", "--table", str(path), output, str(path)])
    assert done.exit_code == 2 and path.read_text() == text


def test_an_export_counts_a_last_node_that_is_not_full():
    assert "on 1 x 8 + 4 GPUs" in planned("--engine", "megatron", "--gpus", 12).stdout
