"""The parts in one process, held against transformers' and torch's own."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from workloads.ranks import TINY, at

from meshwright.base.errors import InputError
from meshwright.engines import find_engine
from meshwright.engines.builtin.rl import RLSettings
from meshwright.engines.builtin.settings import CommonSettings
from meshwright.spec.architectures import ARCHITECTURES
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.flow import Call, Flow
from meshwright.workloads import generation
from meshwright.workloads.checkpoints import export_model
from meshwright.workloads.generation import Sampling, generate
from meshwright.workloads.learner import Learner
from meshwright.workloads.linear import linear
from meshwright.workloads.parallel_model import ParallelModel
from meshwright.workloads.sequences import Packed, Sequences
from meshwright.workloads.shards import ParameterShape, box_of, holders, inside, owns
from meshwright.workloads.text import TextCodec
from meshwright.workloads.updates import Experience, clipped_loss, update_policy
from meshwright.workloads.world import CallMesh, World

PAIRS = [([5, 6, 7], [8, 9]), ([5, 6, 7], [1, 2, 3, 4, 5]), ([3], [4, 4]), ([9, 8, 7, 6, 5], [1])]


@pytest.fixture(scope="module")
def mesh():
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield CallMesh(World(), at(micro_batch=3))
    torch.distributed.destroy_process_group()


def make_net(mesh, shape=TINY, **call):
    net = ParallelModel(
        Call("train", "train", resolve_model(shape), 4, 16, 8, dtype="fp32", **call), mesh
    )
    for part in net.parts().values():
        # Fresh weights are so small that every token is as likely as any other.
        part.mul_(6 if part.ndim > 1 else 1)
    return net


def as_transformers(net, folder, kind=transformers.AutoModelForCausalLM):
    export_model(net.mesh.world, net.mesh.placement, Learner(net, CommonSettings()), None, folder)
    return kind.from_pretrained(folder, attn_implementation="eager").eval()


def own_log_probs(model, prompt, response):
    tokens = torch.tensor(prompt + response)
    log_probs = model(tokens[None]).logits[0, :-1].log_softmax(-1)
    return log_probs.gather(1, tokens[1:, None])[len(prompt) - 1 :, 0]


def family_shape(family):
    kind, shape = ARCHITECTURES[family], TINY | {"family": family, "vocab": 32}
    if kind.moe:
        shape |= {"experts": 4, "expert_ffn": 16}
    if family in ("deepseek_v2", "deepseek_v3", "glm4_moe", "qwen2_moe"):
        shape |= {"shared_experts": 1, "dense_layers": 1}
    if kind.mla:
        shape |= {"mla_kv_rank": 8, "mla_nope_dim": 8, "mla_rope_dim": 4, "mla_v_dim": 6}
    if kind.mla or not kind.gated:
        shape |= {"kv_heads": 4}
    return shape | ({"window": 3} if family in ("mistral", "gemma3_text", "qwen3") else {})


@pytest.mark.parametrize("family", [name for name in ARCHITECTURES if name != "vit"])
def test_every_family_is_refused_or_agrees_with_transformers(family, mesh, tmp_path):
    call = Call("train", "train", resolve_model(family_shape(family)), 4, 16, dtype="fp32")
    if family in ("gemma2", "gpt_oss", "mpt"):
        with pytest.raises(InputError, match=f"cannot run {family}"):
            find_engine("train").space(Flow("train", (call,)), None)
        return
    net = make_net(mesh, family_shape(family))
    theirs = as_transformers(net, tmp_path / "model")
    loaded = ParallelModel(replace(call, model=resolve_model(str(tmp_path / "model"))), mesh)
    sampled, log_probs = generate(loaded, [prompt for prompt, _ in PAIRS], range(4), Sampling(5))
    given_pairs = Sequences.of(PAIRS)
    for batch, ours in ((given_pairs, net.token_scores(given_pairs)), (sampled, log_probs)):
        expected = torch.cat([own_log_probs(theirs, *pair) for pair in batch.pairs()])
        torch.testing.assert_close(ours[batch.mask], expected, atol=1e-4, rtol=0)


def test_greedy_generation_is_that_of_transformers(mesh, tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "PREFILL_TOKENS", 4)
    net = make_net(mesh, TINY | {"vocab": 16})
    theirs = as_transformers(net, tmp_path / "model")
    prompts = [[n % 16, 3, n // 2][: 1 + n % 3] for n in range(12) for _ in range(1 + n % 2)]
    ours, _ = generate(net, prompts, range(18), Sampling(8, 0.0, stop_tokens=(2, 7, 11)))
    for prompt, response in ours.pairs():
        ids = torch.tensor([prompt])
        options = {"max_new_tokens": 8, "eos_token_id": [2, 7, 11], "pad_token_id": 0}
        expected = theirs.generate(ids, attention_mask=torch.ones_like(ids), **options)
        assert prompt + response == expected[0].tolist()
    assert len({len(response) for _, response in ours.pairs()}) > 2


@pytest.mark.parametrize("options", [{}, {"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.6}])
def test_tokens_are_drawn_with_their_probabilities(options, mesh):
    net = make_net(CallMesh(mesh.world, at(micro_batch=4000)), TINY | {"vocab": 8})
    sampling = Sampling(1, **options)
    with torch.no_grad():
        each = net.token_scores(Sequences.of([([1], [n]) for n in range(8)]), sampling.temperature)
    chances, ids = each[:, 1].exp().sort(descending=True)
    kept = sampling.top_k or int((chances.cumsum(0) < sampling.top_p).sum()) + 1
    chances[kept:] = 0
    drawn, _ = generate(net, [[1]] * 4000, range(4000), sampling)
    shares = drawn.tokens[:, 1].bincount(minlength=8)[ids] / 4000
    torch.testing.assert_close(shares, chances / chances.sum(), atol=0.025, rtol=0)
    assert not shares[kept:].any()


def test_a_reward_model_scores_as_transformers_does(mesh, tmp_path):
    net = make_net(mesh, scalar_head=True)
    theirs = as_transformers(net, tmp_path / "m", transformers.AutoModelForSequenceClassification)
    expected = torch.cat([theirs(torch.tensor([p + r])).logits[0] for p, r in PAIRS])
    torch.testing.assert_close(net.rewards(Sequences.of(PAIRS)), expected)


def test_a_language_model_can_start_a_critic_but_gives_no_rewards(mesh, tmp_path):
    as_transformers(make_net(mesh), tmp_path / "model")
    critic = Call("c", "train", resolve_model(str(tmp_path / "model")), 4, 16, dtype="fp32")
    critic = replace(critic, scalar_head=True)
    assert not ParallelModel(critic, mesh).token_scores(Sequences.of(PAIRS)).any()
    with pytest.raises(InputError, match="must be a sequence classifier"):
        ParallelModel(replace(critic, kind="inference"), mesh)
    assert TextCodec(critic.model).known_tokenizer is None


def test_updates_are_those_of_torchs_adamw_with_clipping(mesh, tmp_path):
    net = make_net(mesh)
    theirs, batch = as_transformers(net, tmp_path / "model"), Sequences.of(PAIRS)
    learner = Learner(net, CommonSettings(weight_decay=0.1, max_grad_norm=0.5, eps=1e-5))
    groups = [
        {"params": [p for p in theirs.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), eps=1e-5)
    for _ in range(3):
        ours = learner.update(
            torch.arange(4), lambda rows: {"loss": -net.token_scores(batch[rows]).sum()}, 0.01
        )
        optimizer.zero_grad()
        (-sum(own_log_probs(theirs, *pair).sum() for pair in PAIRS)).backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        optimizer.step()
        assert ours["grad_norm"] == pytest.approx(float(norm), rel=1e-4)
    torch.testing.assert_close(net.parts(), dict(theirs.named_parameters()), atol=5e-5, rtol=0)


def test_clipping_is_asymmetric_and_only_ever_pessimistic():
    ratios, signs = torch.tensor([2, 1.25, 0.5, 2, 0.5]), torch.tensor([1, 1, 1, -1, -1])
    assert clipped_loss(ratios, signs, 0.2, 0.28).tolist() == pytest.approx(
        [-1.28, -1.25, -0.5, 2, 0.8]
    )


def policy_step(mesh, pairs=PAIRS, scored=(True,) * 4, odds=1.0, reference=None, **settings):
    """Update on advantages of 1, with samples that were `odds` times likelier than they are."""
    net, batch = make_net(mesh), Sequences.of(pairs)
    now = net.token_scores(batch).detach()
    seen = Experience(
        batch,
        torch.tensor(scored),
        batch.mask.float(),
        now + torch.tensor(odds).log(),
        None if reference is None else now + reference,
        stale=True,
    )
    return update_policy(Learner(net, CommonSettings()), seen, RLSettings(**settings), 0.0)


def test_stale_samples_are_weighed_by_a_capped_ratio(mesh):
    fresh = policy_step(mesh)["grad_norm"]
    assert policy_step(mesh, odds=4.0)["grad_norm"] == pytest.approx(fresh / 4)
    assert policy_step(mesh, odds=0.1)["grad_norm"] == pytest.approx(fresh * 2)
    assert policy_step(mesh, odds=0.1, importance_cap=0)["grad_norm"] == pytest.approx(fresh)


def test_the_kl_term_and_the_averages(mesh):
    figures = policy_step(mesh, reference=1.0, kl=0.5)
    assert figures["kl"] == pytest.approx(torch.e - 2, rel=1e-5)
    assert figures["loss"] == pytest.approx(-1 + 0.5 * (torch.e - 2), rel=1e-5)
    assert policy_step(mesh, average="sequence")["loss"] == pytest.approx(-1)
    assert policy_step(mesh, advantage="dr_grpo")["loss"] == pytest.approx(-10 / (4 * 8))


def test_a_failed_sample_is_as_if_it_had_not_been_drawn(mesh):
    options = {"reference": 1.0, "kl": 0.5}
    without = policy_step(mesh, PAIRS[:3], (True,) * 3, **options)
    assert policy_step(mesh, scored=(True, True, True, False), **options) == pytest.approx(without)
    assert policy_step(mesh, scored=(False,) * 4) == {}


def test_our_linear_layer_is_torchs():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, 130), (150, 130), (150,))]
    ours, theirs = linear(*inputs), torch.nn.functional.linear(*inputs)
    gradient = torch.randn(5, 2, 150).transpose(0, 1)
    torch.testing.assert_close(
        [ours, *torch.autograd.grad(ours, inputs, gradient)],
        [theirs, *torch.autograd.grad(theirs, inputs, gradient)],
        atol=1e-4,
        rtol=0,
    )


SOME_IDS = st.lists(st.integers(0, 1), min_size=1, max_size=3)


@given(st.lists(st.tuples(SOME_IDS, SOME_IDS), min_size=1, max_size=6))
def test_packing_loses_nothing_and_repeats_no_prompt(pairs):
    batch = Sequences.of(pairs)
    packed = Packed(batch, torch.device("cpu"))
    rows = packed.unpack(packed.ids[0])[0].tolist()
    for row, (prompt, response) in zip(rows, pairs, strict=True):
        assert row[: len(prompt + response) - 1] == prompt + response[:-1]
    assert packed.ids[0, packed.picks].tolist() == [t for p, r in pairs for t in [p[-1], *r[:-1]]]
    prompts = [None] + [prompt for prompt, _ in pairs]
    shared = sum(len(b) for a, b in pairwise(prompts) if a == b and b[1:])
    assert packed.ids.numel() == sum(len(p + r) - 1 for p, r in pairs) - shared


@given(
    st.tuples(st.integers(1, 9), st.integers(1, 3)),
    st.sampled_from([None, 0, 1]),
    st.integers(1, 5),
    st.integers(1, 3),
    st.sampled_from([0, 3]),
)
def test_the_owners_of_a_parameter_cover_it_exactly_once(size, tp_dim, dp, tp, zero):
    cut, place = (
        ParameterShape((size[0] * tp, size[1] * tp), tp_dim),
        at(2, dp=dp, tp=tp, zero=zero),
    )
    covered = torch.zeros(cut.shape)
    for rank in place.span:
        box = box_of(cut, place, rank)
        if all(box):
            assert owns(cut, place, rank) == (holders(cut, place)[box][0] == rank)
            covered[inside(box, tuple(map(range, cut.shape)))] += owns(cut, place, rank)
    assert (covered == 1).all()


def test_a_chat_is_split_where_the_response_starts():
    text = TextCodec(resolve_model(TINY))
    text.tokenizer.chat_template = (
        "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}|{% endfor %}"
        "{% if add_generation_prompt %}<a>{% endif %}"
    )
    chat = [{"role": "system", "content": "{{ 1 }}"}, {"role": "user", "content": "né"}]
    assert text.decode(text.prompt("né")) == "<u>né|<a>"
    assert text.decode(text.prompt(chat)) == "<s>{{ 1 }}|<u>né|<a>"
    assert text.decode(text.response(chat, "oui")) == "oui|"
    with pytest.raises(InputError, match="the token 256 lies outside"):
        text.prompt([1, 256])
