"""Distributions of lengths, from a cap, a mean, quantiles or a run's log."""

import gzip
import json
import random

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright.base.errors import InputError
from meshwright.cli import main
from meshwright.cost.estimate import estimate
from meshwright.cost.layouts import Layouts
from meshwright.measure.logged_lengths import logged_lengths
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Cluster
from meshwright.spec.devices import find_device
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Batch, Job
from meshwright.spec.layout import Layout
from meshwright.spec.lengths import SHARES, lengths_of, quantiles_text
from meshwright.views.length_text import length_lines

NODE = Cluster(find_device("h100"), 8, 8)


def flow_of(**sizes):
    return build_flow(Job(resolve_model("qwen3-8b"), NODE, "grpo", batch=Batch(**sizes)))


def average(lengths):
    return sum(each * share for each, share in zip(lengths.tokens, SHARES, strict=True))


@given(st.integers(1, 200_000), st.floats(0, 1))
def test_log_normal_lengths_have_the_stated_mean_and_cap(cap, share):
    lengths = lengths_of("response", cap, mean := max(round(share * cap), 1))
    assert average(lengths) == pytest.approx(mean)
    assert list(lengths.tokens) == sorted(lengths.tokens) and lengths.tokens[-1] <= cap
    assert mean - 1e-6 <= lengths.longest(1) <= lengths.longest(64) + 1e-6 <= cap + 1e-5


@settings(max_examples=25)
@given(st.lists(st.integers(1, 8192), min_size=1, max_size=300))
def test_the_mean_and_quantiles_of_any_lengths_agree(observed):
    mean = round(sum(observed) / len(observed))
    assert lengths_of("response", 8192, mean, quantiles_text(observed)).mean == mean


def test_quantiles_are_met_with_or_without_a_mean():
    for mean in (0, 1500):
        lengths = lengths_of("response", 8192, mean, "p50=800, p90=3000, P97:8192")
        assert lengths.quantile(0.5) == pytest.approx(800, rel=0.05)
        assert lengths.quantile(0.9) == pytest.approx(3000, rel=0.1)
        assert lengths.share_at_cap == pytest.approx(0.03, abs=0.005)
        assert average(lengths) == pytest.approx(lengths.mean)


@pytest.mark.parametrize(
    ("mean", "quantiles", "message"),
    [
        (9000, "", "mean_response_len 9000 is above response_len 8192"),
        (0, "p50=900,p90=400", "p50=900 and p90=400, which contradict"),
        (0, "p99=9000", "p99=9000, which is above response_len 8192"),
        (100, "p50=800", "mean between 400 and 4496"),
        (0, "median 800", "has 'median 800'"),
        (0, "p101=5", "has 'p101=5'"),
    ],
)
def test_lengths_that_contradict_each_other_are_named(mean, quantiles, message):
    with pytest.raises(InputError, match=message):
        lengths_of("response", 8192, mean, quantiles)


def test_the_assumed_distribution_is_stated():
    responses, prompts, request = length_lines(
        flow_of(response_len=2048, mean_prompt_len=200).calls
    )
    assert "an assumed mean of 512 tokens, log-normal" in responses
    assert "a mean of 200 tokens, assumed log-normal" in prompts
    assert "--mean-response-len" in request


def test_memory_allows_for_more_than_assumed_lengths_and_a_token_budget_for_any():
    def trained(token_budget=0, **means):
        flow = flow_of(prompt_len=1024, response_len=8192, **means)
        call = flow.with_options(token_budget=token_budget).call("actor_train")
        layouts = Layouts.of([Layout(dp=8, zero=3, micro_batch=8)])
        found = estimate(call, NODE, layouts, framework="verl")
        return found.time_s[0], found.active_bytes[0]

    usual = {"mean_prompt_len": 256, "mean_response_len": 2048}
    assert trained()[0] == trained(**usual)[0] and trained()[1] > 1.2 * trained(**usual)[1]
    at_caps = {"mean_prompt_len": 1024, "mean_response_len": 8192}
    assert trained(65536)[1] == pytest.approx(trained(65536, **at_caps)[1], rel=0.01)


@pytest.mark.parametrize("spell", [str, lambda lengths: "\r\n".join(map(str, lengths))])
def test_a_list_of_lengths_gives_their_mean_and_tail(tmp_path, spell):
    rng = random.Random(0)
    observed = [rng.randint(50, 150) for _ in range(999)] + [5000]
    (path := tmp_path / "lengths").write_text(spell(observed))
    lengths = lengths_of("response", 8192, *logged_lengths(path).values())
    assert lengths.mean == round(sum(observed) / 1000)
    assert lengths.longest(10_000) == pytest.approx(5000, rel=0.01)


def test_a_recipe_takes_its_lengths_from_a_file_beside_it(tmp_path):
    (recipe := tmp_path / "job.yaml").write_text(
        "model: qwen3-1.7b\nroles: {main: {engine: verl}}\n"
        "cluster: {device: h100, gpus_per_node: 8}\n"
        "plan: {lengths_from: seen.txt}\n"
    )
    assert "job.yaml:4" in CliRunner().invoke(main, ["plan", str(recipe)]).stderr
    (tmp_path / "seen.txt").write_text("100\n200\n600\n")
    result = CliRunner().invoke(main, ["plan", str(recipe), "--json"])
    lengths = {"mean_prompt_len": 256, "mean_response_len": 300, "assumed": ["mean_prompt_len"]}
    assert json.loads(result.stdout)["lengths"] == lengths


def test_a_log_gives_its_means_and_its_share_at_the_cap(tmp_path):
    line = (
        "step:{} - timing_s/step:10.0 - timing_s/gen:6.0 - response_length/mean:900.0 - "
        "response_length/max:2048.0 - response_length/clip_ratio:0.2 - prompt_length/mean:110.0\n"
    )
    (path := tmp_path / "job.log").write_text("".join(map(line.format, range(1, 6))))
    assert logged_lengths(path) == {
        "mean_prompt_len": 110,
        "mean_response_len": 900,
        "response_quantiles": "p80.0000=2048",
    }
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert logged_lengths(path)["mean_response_len"] == 900
    path.write_text("nothing of use\n")
    with pytest.raises(InputError, match=":1: this is no length, nor a step of an RL log"):
        logged_lengths(path)
