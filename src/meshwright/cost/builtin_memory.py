"""The peak memory of the built-in engines, whose code is known down to each buffer.

A step is a list of moments, and its peak is the fullest. `make check-traces` compares them with
the engines themselves.
"""

from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from meshwright.cost.activations import FORWARD_STREAMS
from meshwright.cost.call_setup import FP32_BYTES, FULL, SELECTIVE, CallSetup
from meshwright.cost.columns import Num, Parts, larger, largest, pick, pick_parts, some, summed
from meshwright.cost.frameworks import PREFILL_TOKENS
from meshwright.cost.weights import RankWeights, sharded

NORM_FORWARD_COPIES, NORM_BACKWARD_COPIES = 2, 5
"""The fp32 tensors as wide as the stream that transformers' RMSNorm holds at once, in each pass."""
GATED_TENSORS = 4
"""A gated MLP's wide tensors: two products, the activation, and what multiplying them gives."""


def runs_builtin(setup: CallSetup) -> Num:
    """Return whether a built-in engine runs this layout. Others keep the general formulas."""
    x = setup.layout
    if not some(setup.traits.builtin):
        return False
    plain = (x.pp * x.cp * x.ep == 1) & (x.zero != 1) & (x.recompute != SELECTIVE)
    return setup.traits.builtin * plain * (1 - setup.work.offload_activations)


def is_sharded(setup: CallSetup) -> Num:
    return 1.0 * ((setup.layout.zero > 0) & (setup.layout.dp > 1))


def trains_all(setup: CallSetup) -> Num:
    return 1.0 * setup.work.trains * (setup.work.lora_rank == 0)


def shards_weights(setup: CallSetup) -> Num:
    """Return whether FSDP shards the model's own weights. A frozen base needs ZeRO 3 for that."""
    return is_sharded(setup) * np.maximum(trains_all(setup), setup.layout.zero == 3)


def with_padded_experts(setup: CallSetup, held: RankWeights) -> RankWeights:
    """FSDP gives each rank whole experts, and pads their number to a multiple of the ranks."""
    if not setup.has_experts:
        return held
    routings = [shard.routing for shard in setup.shards if shard.routing]
    experts = np.maximum(largest([each.experts for each in routings]), 1)
    ranks = pick(shards_weights(setup), setup.layout.dp, 1)
    padding = np.ceil(experts / ranks) * ranks / experts - 1
    return replace(
        held,
        routed=held.routed * (1 + padding),
        stored_routed=held.stored_routed * (1 + padding),
        trained_routed=held.trained_routed * (1 + padding * trains_all(setup)),
        block=held.block + padding * largest([each.weights for each in routings]),
    )


def distinct_prompts(setup: CallSetup, rows: Num) -> Num:
    """Return the most prompts in so many consecutive sequences of one rank."""
    samples = setup.work.samples_per_prompt

    def keeps_step(count: Num) -> Num:
        return (count % samples == 0) | (samples % count == 0)

    straddled = 1 - keeps_step(rows) * keeps_step(setup.sequences)
    return np.minimum(np.ceil(rows / samples) + straddled, rows)


def forward_bytes(setup: CallSetup) -> Num:
    """Return what one token takes in a pass that keeps nothing for a backward one."""
    hidden, size = setup.model.hidden, setup.work.itemsize
    widest = largest([layer.saved(setup.rank).transient for layer in setup.model.layers])
    # The gate's product is freed once it is activated.
    in_mlp = size * (widest * (1 - 1 / GATED_TENSORS) + FORWARD_STREAMS * hidden)
    in_norm = hidden * (size * FORWARD_STREAMS + NORM_FORWARD_COPIES * FP32_BYTES)
    return np.maximum(in_mlp, in_norm)


def prefill_bytes(setup: CallSetup) -> Num:
    """Return the activations of generation, which prefills a few distinct prompts at a time."""
    prompt = np.maximum(setup.work.seq_len - setup.work.response_len, 1)
    at_once = np.maximum(PREFILL_TOKENS // prompt, 1)
    prompts: Num = np.minimum(distinct_prompts(setup, setup.most_running), at_once)
    return prompts * prompt * forward_bytes(setup)


@dataclass(frozen=True)
class StepMoments:
    """The moments of a training or inference call, each without its weights and optimizer."""

    setup: CallSetup
    held: RankWeights
    gradient_bytes: Num
    """The device's share of a step's gradients."""

    def peak(self) -> Parts:
        depth = self.setup.model.depth
        # Both sums change evenly from the second block to the last but one, so the ends decide.
        blocks = [self._in_block(np.clip(done, 0, depth - 1)) for done in (0, 1, depth - 2)]
        both = larger(self._at_start(), self._at_loss())
        training = reduce(larger, [both, self._in_last_norm(), *blocks, self._at_end()])
        scoring = larger(both, self._in_forward())
        return pick_parts(self.setup.work.trains, training, scoring)

    @cached_property
    def _trains_all(self) -> Num:
        return trains_all(self.setup)

    @cached_property
    def _gathered_itemsize(self) -> Num:
        """Bytes per weight in the copy that FSDP gathers or casts for a pass, if it makes one."""
        setup = self.setup
        casts = self._trains_all * (setup.work.itemsize < FP32_BYTES)
        return setup.work.itemsize * (casts + shards_weights(setup) + setup.optimizer_on_host > 0)

    @cached_property
    def _sent_itemsize(self) -> Num:
        """Bytes per weight in an all-gather's own buffer, from which the weights are copied out."""
        return self._gathered_itemsize * is_sharded(self.setup)

    @cached_property
    def _reduced_itemsize(self) -> Num:
        """Bytes per weight in a reduce-scatter's input, which FSDP keeps until the next one."""
        return FP32_BYTES * self._trains_all * (self._gathered_itemsize > 0)

    @cached_property
    def _keeps_blocks(self) -> Num:
        return 1.0 * self.setup.work.trains * (self.setup.layout.zero == 2)

    @cached_property
    def _kept_bytes(self) -> Num:
        """The weights that stay gathered through a pass: the two ends and, at ZeRO 2, all."""
        held = self.held
        kept = pick(self._keeps_blocks, held.dense + held.routed, held.ends)
        return kept * self._gathered_itemsize

    @cached_property
    def _head_weights(self) -> Num:
        """The weights of a head that the loss computes in chunks. A scalar head's are few."""
        return self.setup.model.head.parameters / self.setup.layout.tp

    @cached_property
    def _head_gradient_bytes(self) -> Num:
        """It waits for the embedding's, since FSDP reduces the two ends together."""
        return self._trains_all * self._head_weights * self.setup.work.itemsize

    @cached_property
    def _tokens(self) -> Num:
        """The tokens of a micro-batch, in which the samples of a prompt hold it once."""
        setup, work = self.setup, self.setup.work
        # A pretrained reward model reads each sample anew, in its own tokens.
        rewards = (setup.model.head.outputs == 1) * (1 - work.trains) * (1 - work.borrowed)
        repeats = setup.micro_batch - distinct_prompts(setup, setup.micro_batch)
        shared = (work.seq_len - work.response_len) * (work.response_len > 0) * (1 - rewards)
        return setup.most_tokens - repeats * shared

    @cached_property
    def _stream_bytes(self) -> Num:
        return self._tokens * self.setup.model.hidden * self.setup.work.itemsize

    @cached_property
    def _layer_bytes(self) -> list[Num]:
        """What each distinct layer saves of a micro-batch for its backward pass."""
        setup, size, tokens = self.setup, self.setup.work.itemsize, self._tokens
        sizes = []
        for layer in setup.model.layers:
            saved = layer.saved(setup.rank)
            # A norm keeps its input in fp32 and, for the gradient of its scale, its output.
            per_normed = pick(layer.rms_norm, FP32_BYTES + size * self._trains_all, size)
            normed = per_normed * (layer.norms * layer.hidden + saved.normed)
            own = tokens * (normed + size * (layer.hidden + saved.elements))
            if layer.attention_kernels(setup.rank, setup.work.seq_len):
                # Attention gives each sample its own copy of the prompt, and packs its result.
                repeated = setup.most_tokens - tokens
                packed = (repeated > 0) * tokens * layer.hidden / setup.layout.tp
                own = own + size * (repeated * saved.elements + packed)
            sizes.append(own * setup.constants.activations)
        return sizes

    @cached_property
    def _block_bytes(self) -> Num:
        return largest([summed(each) for each in self.setup.model.by_block(self._layer_bytes)])

    @cached_property
    def _stored_bytes(self) -> Num:
        """What all blocks hold when the forward pass ends."""
        setup, model = self.setup, self.setup.model
        whole = model.weighted(model.repeats, self._layer_bytes)
        recomputed = setup.recomputed
        kept = recomputed * model.depth * self._stream_bytes + (1 - recomputed) * whole
        return setup.work.trains * kept

    def _gradients(self, blocks_done: Num) -> Num:
        """A step's first micro-batch makes the gradients block by block, and later ones add."""
        held = self.held
        share = blocks_done / self.setup.model.depth * (1 - held.ends / (held.dense + held.routed))
        return self.gradient_bytes * pick(self.setup.micro_batches > 1, 1.0, share)

    def _at_start(self) -> Parts:
        """The ends' all-gather buffer lives on until the first block is copied out of its own."""
        held = self.held
        buffers = (held.ends + held.block) * (self._gathered_itemsize + self._sent_itemsize)
        return {"gradients": self._gradients(0), "buffers": buffers, "activations": 0.0}

    def _in_forward(self) -> Parts:
        block = self.held.block * (self._gathered_itemsize + self._sent_itemsize)
        working = self._tokens * forward_bytes(self.setup) * self.setup.constants.activations
        return {"buffers": self._kept_bytes + block, "activations": working}

    def _at_loss(self) -> Parts:
        setup, work, model = self.setup, self.setup.work, self.setup.model
        size, scored = work.itemsize, setup.most_tokens * setup.scored_share
        chunks = pick(setup.fuses_loss, setup.loss_chunks(scored), 1.0)
        logits = scored / chunks * model.head.outputs_per_token / setup.layout.tp
        narrow = size * (size < FP32_BYTES)
        # A chunk's logits are widened beside the head's summed gradient. Then their own gradient
        # gives that chunk's share of it.
        head = self._trains_all * self._head_weights
        widened = logits * (FP32_BYTES + narrow) + (chunks > 1) * head * FP32_BYTES
        shared = logits * size + head * (FP32_BYTES + pick(chunks > 1, size, narrow))
        # The last norm's output, the part of it that is scored, and that part's gradient.
        picked = scored * model.hidden * size * ((setup.scored_share < 1) + work.trains)
        saved = work.trains * (FP32_BYTES / size + self._trains_all)
        normed = self._stream_bytes * (1 + saved)
        return {
            "gradients": self._gradients(0),
            "buffers": self._kept_bytes + self.held.block * self._sent_itemsize,
            "activations": self._stored_bytes + normed + picked,
            "logits": np.maximum(widened, work.trains * shared) * setup.constants.logits,
        }

    def _in_last_norm(self) -> Parts:
        """The backward pass of the norm before the head."""
        copies = (1 + NORM_BACKWARD_COPIES) * FP32_BYTES / self.setup.work.itemsize
        prefetched = (1 - self._keeps_blocks) * self.held.block * self._sent_itemsize
        return {
            "gradients": self._gradients(0),
            "buffers": self._kept_bytes + prefetched + self._head_gradient_bytes,
            "activations": self._stored_bytes + self._stream_bytes * copies,
        }

    def _in_block(self, done: Num) -> Parts:
        """The backward pass of a block, after `done` others."""
        setup, block = self.setup, self.held.block
        weights = (1 - self._keeps_blocks) * block * (self._gathered_itemsize + self._sent_itemsize)
        reducing = (done > 0) * block * self._reduced_itemsize
        stored = self._stored_bytes * (1 - done / setup.model.depth)
        recomputes = setup.layout.recompute == FULL
        return {
            "gradients": self._gradients(done),
            "buffers": self._kept_bytes + weights + self._head_gradient_bytes + reducing,
            "activations": stored + recomputes * self._block_bytes + self._backward_bytes,
        }

    @cached_property
    def _backward_bytes(self) -> Num:
        """The most that a block's backward pass adds to what its forward pass has saved."""
        setup, size, stream = self.setup, self.setup.work.itemsize, self._stream_bytes
        model = setup.model
        widest = largest([layer.saved(setup.rank).transient for layer in model.layers])
        wide = self._tokens * size * widest / GATED_TENSORS
        gradients = self._trains_all * self.held.block * size
        of_mlp = self._trains_all * size * largest([shard.weights for shard in setup.shards])
        # The MLP's product gives way to its gradient, which two more follow from.
        in_mlp = 2 * wide + stream + of_mlp / 3
        # A norm has freed its output by then, and the layer after it all that it saved.
        norm = stream * (NORM_BACKWARD_COPIES * FP32_BYTES / size - 1 - self._trains_all)
        after_mlp = norm + stream + of_mlp - GATED_TENSORS * wide
        at_end = norm + stream * (2 + FP32_BYTES / size) + gradients - self._block_bytes
        return largest([in_mlp, after_mlp, at_end])

    def _at_end(self) -> Parts:
        """The embedding's backward pass, and the reduce-scatter of the two ends."""
        setup, held, size = self.setup, self.held, self.setup.work.itemsize
        ends, reduced = self._trains_all * held.ends, self._reduced_itemsize
        unreduced = self._trains_all * held.embedding * size + self._head_gradient_bytes
        # ZeRO 2 keeps its weights for the next micro-batch, and otherwise they are freed by now.
        kept = self._kept_bytes * self._keeps_blocks * (setup.micro_batches > 1)
        arriving = np.maximum(kept, held.ends * self._gathered_itemsize) + unreduced
        share = sharded(setup, ends, 0.0, setup.layout.zero > 0)
        sending = kept + ends * reduced + np.maximum(ends * size, share * reduced)
        buffers = np.maximum(arriving + held.block * reduced, sending)
        return {"gradients": self._gradients(setup.model.depth), "buffers": buffers}
