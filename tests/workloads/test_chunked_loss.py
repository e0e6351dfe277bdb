"""The chunked loss gives the values and gradients of whole logits, and never holds those."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from workloads.ranks import TINY, assert_same_weights, at, run

from meshwright.spec.catalogue import resolve_model
from meshwright.spec.flow import Call
from meshwright.workloads.chunked_loss import ChunkedHead
from meshwright.workloads.parallel_model import ParallelModel
from meshwright.workloads.sequences import Sequences
from meshwright.workloads.world import CallMesh, World


@pytest.mark.parametrize("seed", range(24))
def test_values_and_gradients_are_those_of_whole_logits(seed):
    torch.manual_seed(seed)
    tokens, chunk, vocab = (int(torch.randint(1, most, ())) for most in (40, 20, 3000))
    hidden = torch.randn(tokens, 16, requires_grad=True)
    weight = torch.randn(vocab, 16, requires_grad=seed % 4 > 0)
    targets, gains = torch.randint(vocab, (tokens,)), torch.randn(tokens)
    temperature = (1, 0.7)[seed % 2]
    config = [{}, {"logits_scaling": 4}, {"final_logit_softcapping": 5}][seed % 3]
    mesh = CallMesh(World(), at())
    head = ChunkedHead(targets, SimpleNamespace(**config), temperature, mesh, chunk)

    def loss_of(scores, at):
        return gains[at] * (scores / 20).exp()

    def gradients(loss):
        return torch.autograd.grad(3 * loss, [x for x in (hidden, weight) if x.requires_grad])

    logits = hidden @ weight.T / config.get("logits_scaling", 1)
    if "final_logit_softcapping" in config:
        logits = 5 * (logits / 5).tanh()
    expected = -torch.nn.functional.cross_entropy(logits / temperature, targets, reduction="none")
    total = loss_of(expected, slice(None)).sum()
    wanted = (total, expected, gradients(total))
    scores = head.log_probs(hidden, weight)
    for loss, found in (
        (loss_of(scores, slice(None)).sum(), scores),
        head.loss(hidden, weight, loss_of),
    ):
        torch.testing.assert_close((loss, found, gradients(loss)), wanted, atol=2e-5, rtol=1e-5)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize(("fused_loss", "held"), [(None, 1024), (False, 2500)])
def test_only_one_chunks_logits_exist(fused_loss, held):
    model = resolve_model(TINY | {"layers": 1})
    call = Call("train", "train", model, 50, 51, dtype="fp32", fused_loss=fused_loss)
    net = ParallelModel(call, CallMesh(World(), at()))
    batch = Sequences.of([([1], [2] * 50)] * 50)
    with LargestTensor() as largest:
        (net.cross_entropy(batch) + net.token_scores(batch).sum()).backward()
    assert largest.elements == held * model.vocab


def test_several_chunks_under_tp_give_one_ranks_whole_loss(tmp_path):
    def train(name, place, **options):
        batch, settings = {"global_batch": 40, "seq_len": 64}, {"steps": 2, "save": True}
        return run(
            tmp_path / name, "train", place, settings | {"eps": 1e-5}, batch=batch, **options
        )

    whole = train("whole", at(micro_batch=40), fused_loss=False)
    chunked = train("chunked", at(tp=2, micro_batch=40))
    assert chunked.figures("loss") == pytest.approx(whole.figures("loss"), abs=1e-5)
    assert_same_weights(chunked.weights(), whole.weights())
