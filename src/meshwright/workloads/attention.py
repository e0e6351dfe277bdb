"""Attention over packed sequences and over a KV cache, plugged into any Hugging Face decoder.

A model built with `attn_implementation=IMPLEMENTATION` takes one of these as `attend=`.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from meshwright.workloads.sequences import Packed

IMPLEMENTATION = "meshwright"


class Attend(Protocol):
    def __call__(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """From [batch, heads, tokens, size] to [batch, tokens, heads, size]."""


def _dispatch(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, _mask: Any, *, attend: Attend, **given: Any
) -> tuple[Tensor, None]:
    options = {key: given[key] for key in ("dropout", "scaling", "sliding_window") if key in given}
    return attend(layer, q, k, v, **options), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def without_cudnn() -> AbstractContextManager[None]:
    """Turn off cuDNN's attention, which is slow to plan each new sequence length."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


class Causal:
    """Causal attention over packed sequences. Right padding needs no mask, so it stays fused."""

    def __init__(self, packed: Packed) -> None:
        self._packed = packed

    def __call__(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        unpacked = (self._packed.unpack(x.transpose(1, 2).squeeze(0)) for x in (q, k, v))
        results = [self._attend(layer, *group, **options) for group in zip(*unpacked, strict=True)]
        return self._packed.pack(results)[None]

    def _attend(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        self.cache_layer(layer.layer_idx, k, v)
        mask, length = None, q.shape[2]
        if (window := options.pop("sliding_window", None)) and window < length:
            mask = q.new_ones((1, 1, length, length), dtype=torch.bool).tril().triu(1 - window)
        elif q.is_cuda and q.dtype == torch.float32 and q.shape[1] > k.shape[1]:
            # In fp32, CUDA's only kernel for grouped queries stores every attention score.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        with nullcontext() if self._packed.dense else without_cudnn():
            result, _ = sdpa_attention_forward(layer, q, k, v, mask, **options)
        return cast(Tensor, result)

    def cache_layer(self, layer: int, k: Tensor, v: Tensor) -> None:
        """Receive a layer's unpacked keys and values, which only `Prefill` stores."""


class KVCache:
    """The keys and values of a batch in decoding, allocated once, with prompts right-aligned."""

    def __init__(self, prompt_lens: Tensor, new_tokens: int) -> None:
        self.prompt_width = self.length = int(prompt_lens.max())
        self._width = self.length + new_tokens
        self._padding = self.length - prompt_lens
        self._padded = bool(self._padding.any())
        self._layers: dict[int, tuple[Tensor, ...]] = {}
        self._masks: dict[int | None, Tensor | None] = {}

    def fill(self, layer: int, rows: slice, k: Tensor, v: Tensor) -> None:
        if layer not in self._layers:
            self._layers[layer] = tuple(
                x.new_empty(len(self._padding), x.shape[1], self._width, x.shape[3]) for x in (k, v)
            )
        for cache, x in zip(self._layers[layer], (k, v), strict=True):
            cache[rows, :, : self.prompt_width] = x

    def advance(self) -> Tensor:
        """Make room for one more token in each row, and return its position."""
        self.length += 1
        self._masks.clear()
        return (self.length - 1 - self._padding)[:, None]

    def narrow(self, rows: Tensor) -> None:
        """Keep only these rows."""
        self._padding = self._padding[rows]
        for layer, caches in self._layers.items():
            self._layers[layer] = tuple(cache[rows] for cache in caches)

    def __call__(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        keys, values = (cache[:, :, : self.length] for cache in self._layers[layer.layer_idx])
        keys[:, :, -1:], values[:, :, -1:] = k, v
        mask = self._mask(options.get("sliding_window"))
        # Treat the query heads of one KV head as its tokens, so that the cache is read once.
        grouped = q.reshape(len(q), k.shape[1], -1, q.shape[3])
        result = torch.nn.functional.scaled_dot_product_attention(
            grouped, keys, values, mask, scale=options.get("scaling")
        )
        return result.reshape(len(q), 1, q.shape[1], -1)

    def _mask(self, window: int | None) -> Tensor | None:
        if window not in self._masks:
            oldest = max(0, self.length - window) if window else 0
            self._masks[window] = None
            if self._padded or oldest:
                columns = torch.arange(self.length, device=self._padding.device)
                self._masks[window] = columns >= self._padding.clamp(min=oldest).view(-1, 1, 1, 1)
        return self._masks[window]


class Prefill(Causal):
    """Attend over distinct prompts, and give each one's keys and values to all its cache rows."""

    def __init__(
        self, packed: Packed, cache: KVCache, rows: slice, prompts: Tensor, lengths: Tensor
    ) -> None:
        """`prompts` and `lengths` say, for each of `rows`, which prompt it has and how long."""
        super().__init__(packed)
        self._cache, self._rows, self._prompts = cache, rows, prompts[:, None]
        from_end = torch.arange(-cache.prompt_width, 0, device=lengths.device)
        self._columns = (lengths[:, None] + from_end).clamp(min=0)

    def cache_layer(self, layer: int, k: Tensor, v: Tensor) -> None:
        k, v = (x[self._prompts, :, self._columns].transpose(1, 2) for x in (k, v))
        self._cache.fill(layer, self._rows, k, v)
