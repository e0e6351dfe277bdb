"""What every page must hold, over many kinds of input; and the picture of a hang."""

import html
import json
import os
import random
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from measure.sample_logs import maxtext, megatron_log, memory, nemo_rl, torchtitan
from measure.simulated_dumps import hung_job, write_dumps

import meshwright as mw
from meshwright.base.blame import Blame, RankWait
from meshwright.cli import main
from meshwright.views.breakdown import MEMORY, parts_table
from meshwright.views.svg import Box, Curve, Lane, box_chart, line_chart
from meshwright.views.wait_chart import wait_pictures, waiting_groups

SCRIPTS = Path(__file__).parents[2] / "examples/scripts"
ODD = "<img src=x>&\"'"
GOOD = megatron_log([100] * 20) + memory(1000)
LOGS = {
    "good.log": GOOD,
    f"{ODD}.log": megatron_log([130] * 20) + memory(1000),
    "one-step.log": megatron_log([100]),
    "one-rl-step.log": nemo_rl(1, 2.0),
    "rl.log": "".join(nemo_rl(step, 2.0) for step in range(1, 9)),
    "titan.log": "".join(torchtitan(10**6 + step, 2 * step) for step in range(30)),
    f"{'long-name-' * 12}.log": "".join(maxtext(step, 1.5) for step in range(6)),
    "nan.log": megatron_log([100] * 4, loss=float("nan")),
    "crashed.log": GOOD + f"ValueError: {ODD} {'x' * 300}\n",
    "no-step.log": "torch.OutOfMemoryError: CUDA out of memory.\n",
}
RL = "plan --model qwen3-8b --flow grpo --engine verl --gpus"
COMMANDS = {
    "advice": "plan pretrain.sh --tokens 1T --price 2",
    "advice, left alone": "plan faster.sh",
    "advice, made to fit": "plan large.sh",
    "advice, nothing fits": "plan long.sh --device a100-40gb --gpus 16",
    "advice, RL": "plan grpo.sh",
    "plan": "plan --model llama-3-8b --gpus 16 --tokens 1T",
    "plan, one GPU": "plan --model qwen3-0.6b --gpus 1",
    "plan, RL": f"{RL} 8",
    "plan, asynchronous": f"{RL} 16 --regime async",
    "sizes": "plan --model llama-3-70b --gpus 8,64,128 --tokens 1T",
    "sizes, one fits": "plan --model llama-3-70b --gpus 8,64",
    "sizes, none fits": "plan --model llama-3-70b --gpus 1,2",
    "sizes, RL": f"{RL} 8,16",
    "dumps": "report dumps",
    "compared": "report good.log rl.log crashed.log no-step.log",
    "compared, one step each": "report one-step.log one-rl-step.log",
    "compared, one timed": "report one-step.log no-step.log",
    "gate, passed": "gate good.log --baseline good.log --loss",
    "gate, crashed": "gate no-step.log --baseline good.log",
}


def series(rows, **more):
    points = [{"state": "succeeded", "gpus": 1, "history": []} | row for row in rows]
    document = {"points": points, **more}
    return SimpleNamespace(name=ODD, folder=Path(), succeeded=True, as_json=lambda: document)


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    shutil.copytree(SCRIPTS, folder, dirs_exist_ok=True)
    script = (SCRIPTS / "pretrain.sh").read_text()
    (folder / "large.sh").write_text(script.replace("MICRO_BATCH=1", "MICRO_BATCH=16"))
    (folder / "long.sh").write_text(re.sub(r"--num-layers \d+", "--num-layers 512", script))
    for name, text in LOGS.items():
        (folder / name).write_text(text)
    write_dumps(folder / "dumps", hung_job(64, 4, 21))
    commands = {name: line.split() for name, line in COMMANDS.items()}
    commands |= {name: ["report", name] for name in LOGS}
    commands["compared, all"] = ["report", *LOGS]
    commands["gate, slower"] = ["gate", f"{ODD}.log", "--baseline", "good.log"]
    found = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        mw.advise_job("pretrain.sh").write("faster.sh")
        for number, (name, arguments) in enumerate(commands.items()):
            page = folder / f"{number}.html"
            done = CliRunner().invoke(main, [*arguments, "--html", str(page)])
            assert page.exists(), (name, done.output, done.exception)
            found[name] = page.read_text("utf-8")
    timed = [{"values": {ODD: n}, "mean_step_s": 1 / n, "samples_per_s": 8 * n} for n in (1, 2, 4)]
    scaled = [row | {"gpus": row["values"][ODD]} for row in timed]
    found["sweep"] = mw.html_page(series(timed))
    found["sweep, one point"] = mw.html_page(series(timed[:1]))
    found["sweep, scaling"] = mw.html_page(series(scaled))
    found["sweep, one size ran"] = mw.html_page(series([scaled[0], {"values": {}, "gpus": 2}]))
    found["fit"] = mw.html_page(series([{"values": {}, "largest": 4}], key="micro_batch"))
    return found


def answer(page):
    return html.unescape(re.search(r'<p class="answer[^>]*>(.+?)</p>', page)[1])


def test_no_page_has_an_empty_or_one_bar_chart(pages):
    counts = {"bars": 0, "lines": 0, "tables": 0}
    for name, page in pages.items():
        for kind, text in re.findall(r'<figure class="(bars|lines)">(.*?)</div>', page):
            chart = ElementTree.fromstring(f"{text}</div>")
            counts[kind] += 1
            if kind == "bars":
                bars = {box.get("y") for box in chart.iterfind(".//rect[@class='box']")}
                assert len(bars) > 1, name
            else:
                assert any(" " in line.get("points") for line in chart.iter("polyline")), name
        for table in re.findall(r"<table.*?</table>", page, re.DOTALL):
            assert "<td" in table and table.count('class="track"') != 1, name
            counts["tables"] += 'class="track"' in table
        assert not re.search(r"</h2>(</summary>)?\s*</(section|details)>", page), name
    assert min(counts.values()) >= 8


def test_every_page_is_small_and_self_contained_and_keeps_text_as_text(pages):
    for name, page in pages.items():
        assert len(page) < 100_000, name
        assert not re.search(r"<img|<script|https?:|url\(|@import|\bnan%|\bNone\b[.,<]", page), name
        assert answer(page).endswith("."), name
        assert not re.search(r"held idle|\b(gap|call)\b", page.partition("</style>")[2]), name
    assert html.escape(ODD[:12]) in pages[f"{ODD}.log"]


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("advice", r"With \d changes, a step is predicted to take .* instead of"),
        ("advice, left alone", "Leave it as it is"),
        ("advice, made to fit", "The job does not fit: .* it fits"),
        ("advice, nothing fits", "The job does not fit: .* No change"),
        ("plan", "Each step takes .* The whole run takes"),
        ("plan, RL", "The longest phase is the rollout"),
        ("sizes", "fastest (and cheapest )?on 128 GPUs"),
        ("sizes, one fits", "only on 64 GPUs"),
        ("sizes, none fits", "none of these sizes"),
        ("dumps", "Rank 21 never reached"),
        ("rl.log", "The bottleneck is generation"),
        ("no-step.log", "ran out of GPU memory"),
        ("compared", r"^good.log has the shortest step, 100 ms.* 2 failed"),
        ("gate, passed", "passed all"),
        ("gate, slower", "step time is 130 ms, against the baseline's 100 ms"),
        ("sweep", "3 of 3 .* 32 samples/s, is at .*=4"),
        ("fit", "The largest micro_batch that fits: 4"),
    ],
)
def test_a_page_leads_with_its_answer(pages, name, pattern):
    assert re.search(pattern, answer(pages[name]))


def test_python_gives_the_pages_of_the_command_line(pages, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SCRIPTS / "grpo.sh", tmp_path)
    Path("good.log").write_text(GOOD)
    advice, report = mw.advise_job("grpo.sh"), mw.load_report("good.log")
    assert mw.html_page(advice) == pages["advice, RL"]
    assert mw.html_page(report) == pages["good.log"]
    verdict = mw.gate_report(report, "good.log", mw.Limits(loss=0.01))
    assert mw.html_page(verdict) == pages["gate, passed"]
    assert "The whole run takes" in mw.html_page(advice.plan, budget=mw.Budget(steps=100))
    assert "2 runs compared" in mw.html_page([report, replace(report, name="other")])
    with pytest.raises(TypeError, match="no page for this str"):
        mw.html_page("good.log")


def test_charts_of_one_bar_or_one_point_are_left_out():
    bar, empty = Lane("a", [Box("", 0, 1), Box("", 1, 2)]), Lane("b", [Box("", 0, 0)])
    assert not box_chart([bar, empty], x_label="") and box_chart([bar, bar], x_label="")
    assert not line_chart([Curve("a", [1], [2]), Curve("b", [1, 2], [3, None])], x_label="")


def test_parts_follow_each_other_on_the_scale_of_the_limit():
    table = parts_table("", {"weights": 51, "none": 0, "activations": 25.5}, MEMORY, limit=100)
    assert "left:50%;width:25%" in table.rows[1][3] and "left:98.04%" in table.rows[1][3]


def test_a_hang_of_16384_ranks_is_three_groups_and_a_small_map():
    row = tuple(rank for rank in range(9000, 9008) if rank != 9001)
    columns = [
        RankWait(tuple(r for r in range(rank % 8, 16384, 8) if r != rank), "all_reduce", (rank,))
        for rank in row
    ]
    blame = Blame("absent", "", (9001,), waits=(RankWait(row, "all_gather", (9001,)), *columns))
    assert [len(group.ranks) for group in waiting_groups(blame)] == [1, 7, 7 * 2047]
    chain, grid = wait_pictures(blame)
    assert len(chain + grid) < 20_000 and grid.count("<b ") == 256
    assert re.findall(r'title="([^"]*)" style="background:#ea6c7c', grid) == ["ranks 8960-9023"]


@pytest.mark.parametrize("seed", range(30))
def test_every_waiting_rank_is_in_exactly_one_of_a_few_groups(seed):
    draw = random.Random(seed)
    size = draw.randint(2, 32)
    waits = [
        RankWait((rank,), "recv", (max(rank - draw.choice([1, 1, 2, -1]), 0),))
        for rank in range(size)
    ]
    guilty = draw.choice([(), (0,), (size - 1,)])
    groups = waiting_groups(Blame("absent", "", guilty, waits=tuple(waits)))
    assert sorted(rank for group in groups for rank in group.ranks) == list(range(size))
    assert len(groups) <= 11


@pytest.mark.skipif(not os.environ.get("MESHWRIGHT_BROWSER"), reason="run by make check-pages")
def test_in_a_browser_no_label_is_clipped_or_covered_and_no_page_scrolls_sideways(pages, tmp_path):
    frames = "".join(
        f'<iframe title="{html.escape(name)}" width={width} srcdoc="{html.escape(page)}"></iframe>'
        for name, page in pages.items()
        for width in (360, 700, 1280)
    )
    script = Path(__file__).with_name("layout_faults.js").read_text()
    (tmp_path / "all.html").write_text(
        f'<meta charset="utf-8"><script>{script}</script>{frames}', "utf-8"
    )
    command = [os.environ["MESHWRIGHT_BROWSER"], "--headless", "--disable-gpu", "--disable-quic"]
    command += ["--no-first-run", "--disable-background-networking", "--disable-component-update"]
    command += ["--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    command += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", tmp_path / "all.html"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    found = json.loads(html.unescape(re.search(r"<body>(.*)</body>", shown, re.DOTALL)[1]))
    assert found["labels"] > 1000 and found["faults"] == []
