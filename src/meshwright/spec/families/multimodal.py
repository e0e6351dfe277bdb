"""Families that put a vision tower in front of a language model."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from meshwright.base.errors import InputError
from meshwright.spec.families import towers
from meshwright.spec.families.config import ModelConfig, Reader, Shape, transformers_defaults
from meshwright.spec.families.shared import readers

# The language model that transformers gives a Mistral 3 config that names none.
_MISTRAL_SMALL = {"hidden_size": 5120, "intermediate_size": 32768, "num_hidden_layers": 40}
_MISTRAL_SMALL |= {"head_dim": 128, "vocab_size": 131072, "sliding_window": 0}
# A config with one of these describes a particular model, which the default one is unlikely to be.
_PARTICULAR = ("architectures", "hidden_size", "num_hidden_layers", "vision_config")


@dataclass(frozen=True)
class _Multimodal:
    text: str
    """The language model's `model_type`."""
    tower: Callable[[ModelConfig, int], Shape | None]
    """Reads the tower, given the whole config and the language model's hidden size."""
    any_text: bool = False
    """Whether `text_config` may name another `model_type`."""
    tied_by: tuple[str, ...] = ("outer",)
    """Which of the outer config and the text config can tie the embeddings."""

    def __call__(self, config: ModelConfig) -> Shape:
        config.require_unset("audio_config")
        text = self._text_config(config)
        if text.kind not in readers() or text.kind in READERS:
            raise config.not_understood(f"a {text.kind} language model")
        shape = readers()[text.kind](text)
        sides = {"outer": config, "text": text}
        tied = any(sides[side].flag("tie_word_embeddings") for side in self.tied_by)
        return shape | {"tied_embeddings": tied, "vision": self.tower(config, shape["hidden"])}

    def _text_config(self, config: ModelConfig) -> ModelConfig:
        text = config.section("text_config", self.text)
        if self.any_text and (named := text.get("model_type")):
            return config.section("text_config", str(named))
        if config.get("text_config") is not None:
            return text
        if config.kind in ("qwen2_vl", "qwen2_5_vl"):
            # Their checkpoints keep the language model's keys at the top.
            return replace(config, kind=self.text, defaults=transformers_defaults()[self.text])
        if any(config.given.get(key) for key in _PARTICULAR):
            raise InputError(
                f"it lacks text_config, in which a {config.kind} config has its language model",
                remedy=f"For a language model alone, set model_type to {self.text}.",
            )
        return text.with_defaults(_MISTRAL_SMALL) if config.kind == "mistral3" else text


_EITHER = ("outer", "text")
READERS: dict[str, Reader] = {
    "gemma3": _Multimodal("gemma3_text", towers.gemma3),
    "gemma4": _Multimodal("gemma4_text", towers.gemma4),
    "kimi_k25": _Multimodal("deepseek_v3", towers.kimi, any_text=True),
    "llama4": _Multimodal("llama4_text", towers.llama4, tied_by=("text",)),
    "llava": _Multimodal("llama", towers.llava, any_text=True, tied_by=_EITHER),
    "mistral3": _Multimodal("mistral", towers.mistral3, any_text=True),
    "qwen2_vl": _Multimodal("qwen2_vl_text", towers.qwen2, tied_by=_EITHER),
    "qwen2_5_vl": _Multimodal("qwen2_5_vl_text", towers.qwen2_5, tied_by=_EITHER),
    "qwen3_vl": _Multimodal("qwen3_vl_text", towers.qwen3),
    "qwen3_vl_moe": _Multimodal("qwen3_vl_moe_text", towers.qwen3),
    "qwen3_5": _Multimodal("qwen3_5_text", towers.qwen3),
    "qwen3_5_moe": _Multimodal("qwen3_5_moe_text", towers.qwen3),
}
