from concurrent.futures import ThreadPoolExecutor

import pytest
from evolve.standin import FAULTS, completion, stand_in

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.search_record import SearchRecord
from meshwright.engines.evolve.settings import read_settings
from meshwright.workloads.evolve.endpoint import Ensemble
from meshwright.workloads.evolve.talk import BudgetSpent, ModelUnavailable, Question

QUESTION = Question("Hello?", 0)


def hello(_):
    return "hello"


@pytest.fixture
def model(tmp_path):
    def make(server, several=(), **options):
        one = {"url": server.url, "model": "m", **options}
        settings = read_settings({"advisor": [one | each for each in several] or one})
        return Ensemble("advisor", settings.endpoints("advisor"), SearchRecord(tmp_path))

    return make


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_retried_and_then_loses_only_the_question(model, fault):
    with stand_in([fault, None, fault, fault], hello) as server:
        asked = model(server, retries=1, timeout=2 if fault == "hang" else 60)
        assert asked.ask(QUESTION).text == "hello"
        with pytest.raises(ModelUnavailable):
            asked.ask(QUESTION)
        assert asked.ask(QUESTION).text == "hello" and len(server.requests) == 5


def test_an_answer_lost_in_thought_is_not_paid_for_twice(model):
    with stand_in([(200, completion(None, "length"))]) as server:
        assert model(server).ask(QUESTION).text == "" and len(server.requests) == 1


def test_a_refused_key_ends_the_search_and_is_not_repeated(model, monkeypatch):
    monkeypatch.setenv("MINE", "canary-123")
    with stand_in([(401, '{"error": "bad key canary-123"}')]) as server:
        with pytest.raises(MeshwrightError, match=r"bad key \[redacted\]"):
            model(server, key_from="MINE").ask(QUESTION)
        assert [headers["Authorization"] for headers, _ in server.requests] == ["Bearer canary-123"]


def test_no_key_goes_to_a_server_that_was_not_meant_to_have_it(model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "canary-123")
    with stand_in(answer=hello) as server:
        model(server, max_tokens=9, options={"top_k": 4}).ask(QUESTION)
        ((headers, body),) = server.requests
        assert "Authorization" not in headers and "canary" not in str(headers)
        assert body == {
            "model": "m",
            "max_tokens": 9,
            "top_k": 4,
            "messages": [{"role": "user", "content": "Hello?"}],
        }
        with pytest.raises(InputError, match="needs a key in ABSENT"):
            model(server, key_from="ABSENT")


def test_the_budget_holds_across_threads_and_restarts(model):
    def answered(asked):
        try:
            return asked.ask(QUESTION).text == "hello"
        except BudgetSpent:
            return False

    with stand_in(answer=hello) as server, ThreadPoolExecutor(12) as threads:
        # Each answer costs 1,000 tokens, and could cost a little more.
        asked = model(server, max_tokens=1000, token_budget=5500)
        assert sum(threads.map(answered, [asked] * 12)) == len(server.requests) == 5
        assert not answered(model(server, max_tokens=1000, token_budget=5500))
        assert answered(model(server, max_tokens=1000, token_budget=6500))


def test_questions_are_shared_by_weight_and_alike_after_a_restart(model):
    several = [{"model": "a", "weight": 0.8}, {"model": "b", "weight": 0.2}, {"weight": 0}]
    with stand_in(answer=hello) as server:
        first, again = (model(server, several) for _ in range(2))
        drawn = [first.ask(Question("?", seed)).model for seed in range(100)]
        assert drawn == [body["model"] for _, body in server.requests]
        assert set(drawn) == {"a", "b"} and 70 <= drawn.count("a") <= 90
        assert [again.ask(Question("?", seed)).model for seed in range(10)] == drawn[:10]


def test_each_endpoint_has_its_own_key_and_budget_and_stands_in_for_another(
    model, monkeypatch, capsys
):
    monkeypatch.setenv("MINE", "canary-123")
    with stand_in(answer=hello) as server, stand_in(lambda _: "500") as dead:
        a = {"model": "a", "token_budget": 1500, "key_from": "MINE", "weight": 100}
        b = {"model": "b", "token_budget": 2500}
        asked = model(server, [a, b, {"url": dead.url, "weight": 50}], max_tokens=1000, retries=0)
        assert sorted(asked.ask(Question("?", seed)).model for seed in range(3)) == ["a", "b", "b"]
        with pytest.raises(ModelUnavailable, match=r"advisor m at .* failed"):
            asked.ask(QUESTION)
        with pytest.raises(BudgetSpent):
            model(server, [b, a], max_tokens=1000).ask(QUESTION)
    requests = server.requests + dead.requests
    keys = {(body["model"], headers.get("Authorization")) for headers, body in requests}
    assert keys == {("a", "Bearer canary-123"), ("b", None), ("m", None)}
    assert capsys.readouterr().out.count("stands in, since the advisor m at") == 1
