"""Stop strings, held against decoding each whole response again after every token."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from workloads.ranks import TINY, at

from meshwright.base.errors import InputError
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.flow import Call
from meshwright.workloads.generation import Sampling, generate
from meshwright.workloads.parallel_model import ParallelModel
from meshwright.workloads.stop_strings import StopWatcher
from meshwright.workloads.text import TextCodec
from meshwright.workloads.world import CallMesh, World

BYTES = TextCodec(resolve_model(TINY)).tokenizer
TEXT = st.text("ab \né語", min_size=1, max_size=3)


def first_end(watcher, tokens):
    return next((n + 1 for n, token in enumerate(tokens) if watcher.ends(0, token)), None)


@given(st.lists(TEXT, min_size=1, max_size=3), TEXT, st.lists(TEXT, max_size=8).map("".join))
def test_a_response_ends_with_the_last_byte_of_its_first_stop_string(strings, prompt, response):
    data = response.encode()
    ends = [data.find(s.encode()) + len(s.encode()) for s in strings if s in response]
    watcher = StopWatcher(strings, BYTES, [list(prompt.encode())])
    assert first_end(watcher, data) == min(ends, default=None)


def test_a_stop_string_may_end_inside_a_token_or_be_a_special_one():
    tokenizer = TextCodec(resolve_model(TINY)).tokenizer
    tokenizer.add_tokens(["r>!"])
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokens = tokenizer("</answer>! <end> more").input_ids
    assert first_end(StopWatcher(["wer>"], tokenizer, [[1]]), tokens) == 8
    assert first_end(StopWatcher(["<end>"], tokenizer, [[1]]), tokens) == 10


def test_stop_strings_need_a_tokenizer():
    with pytest.raises(InputError, match="stop strings need a tokenizer"):
        Sampling(4, stop_strings=("a",)).watcher([[1]])


def test_stopping_cuts_the_responses_and_changes_nothing_else(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    call = Call("write", "generate", resolve_model(TINY | {"vocab": 8}), 12, 32, 24, dtype="fp32")
    net = ParallelModel(call, CallMesh(World(), at(micro_batch=6)))
    prompts, strings = [[1]] * 12, ("\1\2", "\3\3")
    whole, whole_scores = generate(net, prompts, range(12), Sampling(24))
    sampling = Sampling(24, stop_strings=strings, tokenizer=BYTES)
    cut, scores = generate(net, prompts, range(12), sampling, 25)
    torch.distributed.destroy_process_group()
    for (_, full), (_, response) in zip(whole.pairs(), cut.pairs(), strict=True):
        ends = [bytes(full).find(s.encode()) + 2 for s in strings if s.encode() in bytes(full)]
        assert response == full[: min(ends, default=24)]
    assert len(set(cut.ends.tolist())) > 3
    torch.testing.assert_close(scores, whole_scores * cut.mask)
