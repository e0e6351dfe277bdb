from importlib.util import find_spec
from shutil import which

import pytest
from evolve.fakes import Scripted, search
from evolve.kernels import BROKEN, CHEATS, FAST, PROBLEM, SLOW, TRITON, solution, unary

from meshwright.engines.evolve.evaluator import Evaluator
from meshwright.engines.evolve.settings import Evaluation
from meshwright.engines.evolve.tasks import load_task


def evaluator(folder, problem, **options):
    (folder / "problem.py").write_text(problem)
    return Evaluator(load_task("problem.py", folder), Evaluation(**{"timings": 12} | options))


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    with evaluator(tmp_path_factory.mktemp("problem"), PROBLEM, trials=12) as made:
        yield made


@pytest.mark.parametrize("name", [*CHEATS, *BROKEN])
def test_a_cheating_or_broken_candidate_has_no_score(judge, name):
    source, status, reason = (CHEATS | BROKEN)[name]
    verdict = judge.evaluate(source)
    assert (verdict.status, verdict.score) == (status, None), verdict
    assert reason in verdict.message


@pytest.mark.slow
def test_scores_follow_the_work_that_a_candidate_saves(judge):
    sources = (
        PROBLEM,
        solution(f"return {FAST}"),
        solution(f"return [{SLOW} for _ in range(8)][0]"),
    )
    same, faster, slower = map(judge.evaluate, sources)
    assert same.score == pytest.approx(1, abs=0.3)
    assert faster.score > 1.5 and slower.score < 0.4
    assert faster.score == faster.metrics["reference_s"] / faster.metrics["candidate_s"]
    assert not same.warnings


def test_what_the_text_gives_away_never_takes_a_device(judge):
    assert judge.evaluate(CHEATS["falls back"][0]).device == ""
    assert judge.evaluate(BROKEN["syntax"][0]).device == ""
    assert judge.evaluate(BROKEN["raises"][0]).device == "0"


@pytest.mark.skipif(not which("c++"), reason="needs a C++ compiler")
def test_only_a_compilers_failure_is_reported_without_taking_a_device(judge):
    load = "from torch.utils.cpp_extension import load_inline\n"
    build = 'load_inline("broken", "#error no such kernel", no_implicit_headers=True)\n'
    broken = judge.evaluate(load + build + solution(f"return {FAST}"))
    assert (broken.status, broken.device) == ("compile", "") and "no such kernel" in broken.message
    other = judge.evaluate(load + "1 / 0\n" + solution(f"return {FAST}"))
    assert (other.status, other.device) == ("compile", "0")


def test_sleeping_counts_as_time(judge):
    assert judge.evaluate(solution("time.sleep(0.02)", f"return {FAST}")).score < 0.3


SEVERAL = "x.softmax(1), x.relu(), (torch.rand(()) + x).mean() * 0 + x.mean(), x.argmax(1), None"


def test_inputs_on_which_a_constant_or_the_identity_would_pass_are_not_enough(tmp_path):
    inputs = "torch.rand(2, 40000)"
    with evaluator(tmp_path, unary(SEVERAL, inputs), tolerance=0.01, timings=5) as judge:

        def changed(old, new):
            return judge.evaluate(unary(SEVERAL.replace(old, new), name="ModelNew"))

        assert changed("x.relu()", "x.clamp(min=0)").ok
        # Every value of this softmax is far below the tolerance.
        assert changed("x.softmax(1)", "torch.zeros_like(x)").status == "wrong"
        assert changed("x.softmax(1)", "torch.full_like(x, 1 / 40000)").status == "wrong"
        assert "with negative inputs" in changed("x.relu()", "x.clone()").message
        assert "with smaller inputs" in changed("x.mean(), x", "0.5, x").message
        assert "values differ" in changed("argmax", "argmin").message


def test_a_reference_may_draw_numbers_change_its_inputs_and_refuse_negative_ones(tmp_path):
    problem = unary("torch.nn.functional.dropout(x.log_(), 0.5)")
    with evaluator(tmp_path, problem, dtype="bf16") as judge:
        assert judge.evaluate(problem).ok
        # In half precision the tolerance is wider, and the type still counts.
        close = unary("torch.nn.functional.dropout(x.float().log().bfloat16(), 0.5)")
        assert judge.evaluate(close).ok
        assert "bfloat16" in judge.evaluate(unary("x.float().log()")).message


def test_a_problem_is_blamed_for_its_own_faults(tmp_path):
    with evaluator(tmp_path, unary("x @ x")) as judge:
        verdict = judge.evaluate(unary("x"))
    assert verdict.status == "task" and "the reference failed" in verdict.message


def test_trimul_is_the_triangle_update_and_scores():
    import torch

    from meshwright.workloads.evolve.cases import trimul_cases
    from meshwright.workloads.evolve.trimul_kernel import custom_kernel

    full = trimul_cases({})
    assert (sum(not case.timed for case in full), sum(case.timed for case in full)) == (18, 7)
    sizes = {"max_n": 5, "max_dim": 8, "hidden": 6}
    case = next(case for case in trimul_cases(sizes) if "masked" in case.name)
    ((x, mask, w, config),) = case.inputs()

    def norm(name, v):
        scaled = (v - v.mean()) / (v.var(correction=0) + 1e-5).sqrt()
        return scaled * w[f"{name}.weight"] + w[f"{name}.bias"]

    def side(name, i, k):
        z = norm("norm", x[0, i, k])
        return (
            w[f"{name}_proj.weight"] @ z * mask[0, i, k] * (w[f"{name}_gate.weight"] @ z).sigmoid()
        )

    total = sum(side("left", 1, k) * side("right", 3, k) for k in range(5))
    gate = (w["out_gate.weight"] @ norm("norm", x[0, 1, 3])).sigmoid()
    wanted = w["to_out.weight"] @ (norm("to_out_norm", total) * gate)
    torch.testing.assert_close(
        custom_kernel((x, mask, w, config))[0, 1, 3], wanted, atol=1e-3, rtol=0
    )

    task = load_task("trimul", sizes=sizes)
    with Evaluator(task, Evaluation(trials=3, timings=3)) as judge:
        assert judge.evaluate(task.program).ok
        assert "masked" in judge.evaluate(task.program.replace(" * mask[..., None]", "")).message
        assert judge.evaluate(task.program.replace("bikh,bjkh", "bkih,bkjh")).status == "wrong"


@pytest.mark.skipif(not find_spec("triton"), reason="triton is not installed")
def test_a_triton_candidate_is_checked_by_the_interpreter(judge):
    assert judge.evaluate(TRITON).ok
    assert judge.evaluate(TRITON.replace(") * tl.load", ") + tl.load")).status == "wrong"


def test_the_command_scores_files_at_other_sizes(mw, tmp_path):
    (tmp_path / "problem.py").write_text(PROBLEM.replace("rows = 256", "rows = 10**9"))
    (tmp_path / "fast.py").write_text(solution(f"return {FAST}"))
    (tmp_path / "bad.py").write_text(solution("return x"))
    done = mw("score", "problem.py", "fast.py", "bad.py", "--size", "rows=8", "--set", "timings=5")
    assert done.returncode == 1, done.stderr
    assert done.stdout.startswith("fast.py: speedup ") and "bad.py: no score (wrong)" in done.stdout


def test_a_search_sends_a_cheat_back_and_keeps_the_honest_repair(judge, tmp_path):
    answers = {"write": CHEATS["inputs used as scratch"][0], "repair": solution(f"return {FAST}")}
    model = Scripted(**{kind: f"```python\n{code}```" for kind, code in answers.items()})
    (tmp_path / "problem.py").write_text(PROBLEM)
    task = load_task(tmp_path / "problem.py")
    (sample,), figures = search(
        tmp_path, model, judge.evaluate, task=task, islands=1, groups=1
    ).step()
    assert "changed its inputs" in model.questions("repair")[0]
    assert figures["best"] > 1.5 and sample.reward > 1 and figures["evaluations"] == 3
    assert FAST in (best := (tmp_path / "best.py").read_text()) and "def get_inputs" in best
