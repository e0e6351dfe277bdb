"""What an engine declares: its table of settings, its dialect and its cost traits."""

import pytest
from engines.cases import EXPORTERS, by_hand, job, plain_plan

from meshwright.base.errors import InputError
from meshwright.cost.frameworks import FRAMEWORKS
from meshwright.cost.rl.engines import RL_ENGINES
from meshwright.engines import SettingError, engine_for_dialect, find_engine
from meshwright.engines.exporter import Draft, Exporter
from meshwright.engines.shared.table import maps
from meshwright.measure.dialects import find_dialect
from meshwright.spec.layout import Layout
from meshwright.spec.space import Space


@pytest.mark.parametrize("name", EXPORTERS)
def test_an_engine_names_a_dialect_and_cost_traits_that_exist(name):
    engine, plan = find_engine(name), plain_plan(name)
    assert engine_for_dialect(find_dialect(engine.dialect).name).dialect == engine.dialect
    traits = engine.space(plan.flow, plan.cluster).framework.split("+")
    assert set(traits) <= {*FRAMEWORKS, *RL_ENGINES}


def test_a_dialect_leads_to_the_first_engine_that_prints_it():
    assert engine_for_dialect("megatron").name == "megatron"
    assert engine_for_dialect("nanotron") is None


class Acme(Exporter):
    name = "acme"
    flows = ("train",)
    table = (maps("tp", "layout.tp"),)


def test_a_subclass_may_translate_the_plan_in_code():
    class Coded(Exporter):
        name, flows, dtypes, lora = "coded", ("train",), ("bf16", "fp32"), True

        def narrow(self, flow, cluster):
            return Space(framework="Megatron-LM")

        def draft(self, planned, given, folder):
            return Draft({"tp": planned.layout(planned.flow.calls[0]).tp}, {"lr": 1})

    plan = by_hand("deepspeed", job(lora_rank=8, offload_optimizer=True), {"*": Layout(dp=4, tp=2)})
    assert Coded().export(plan, {"lr": 2}).args == ("--tp", "2", "--lr", "2")
    assert Coded().space(plan.flow, plan.cluster).framework == "Megatron-LM"


def test_one_row_adds_an_option_to_an_engine():
    class WithLora(Acme):
        table = (*Acme.table, maps("rank", "call.lora_rank"))

    plan = by_hand("deepspeed", job(lora_rank=8), {"*": Layout(dp=4, tp=2)})
    with pytest.raises(InputError, match="LoRA"):
        Acme().export(plan)
    assert WithLora().export(plan).args == ("--tp", "2", "--rank", "8")
    offloaded = by_hand("deepspeed", job(offload_optimizer=True), {"*": Layout(dp=8)})
    with pytest.raises(InputError, match="cannot apply offload"):
        Acme().export(offloaded)
    with pytest.raises(SettingError, match="rank: 4 contradicts the plan"):
        WithLora().export(plan, {"rank": 4})
