"""Converting transformers' `config.json` to a `Model`, and back. The readers are in `families`."""

import re
from collections.abc import Mapping
from typing import Any

from meshwright.base.errors import InputError
from meshwright.spec.model import Model
from meshwright.spec.shapes import model_from_shape

_NAMES = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn": "intermediate_size",
    "vocab": "vocab_size",
    "tied_embeddings": "tie_word_embeddings",
}
_USUAL_TASKS = ("CausalLM", "ConditionalGeneration", "ImageClassification")


def model_from_config(config: Mapping[str, Any], name: str, source: str = "") -> Model:
    """Return the model that a `config.json` describes. One that no reader knows is traced."""
    from meshwright.spec.families.config import ModelConfig, NoNativeReaderError
    from meshwright.spec.families.shared import readers

    kind = config.get("model_type")
    if not isinstance(kind, str):
        raise InputError("it has no model_type", remedy="Give a transformers config.json.")
    unread, head = f"the architecture {kind!r} has no native reader", {}
    try:
        head = classifier_head(config)
        if read := readers().get(kind):
            shape = read(ModelConfig.of(kind, config)) | head
            return model_from_shape(shape | {"name": name, "source": source})
    except NoNativeReaderError as error:
        unread = error.message
    except (TypeError, ValueError, KeyError, AttributeError, ArithmeticError) as error:
        raise InputError(f"a value is missing or of the wrong type: {error}") from None
    from meshwright.spec.tracing.tracer import traced_model

    model = traced_model(config, name, source, unread)
    return model_from_shape(model.as_shape() | head) if head else model


def classifier_head(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of a shape that give it the head that `architectures` names."""
    names = config.get("architectures")
    if names is None or names == []:
        return {}
    if not isinstance(names, list | tuple) or not isinstance(built_as := names[0], str):
        raise InputError(f"architectures must be a list of class names, not {names!r:.80}")
    task = re.search(r"For([A-Z]\w*)$", built_as)
    if not task or task[1] in _USUAL_TASKS:
        return {}
    if task[1] not in ("SequenceClassification", "TokenClassification"):
        raise InputError(
            f"the head of a {built_as} cannot be modelled",
            remedy="Remove `architectures` from a copy of the config to give it a language head.",
        )
    labels = config.get("id2label")
    if not isinstance(labels, Mapping | None):
        raise InputError(f"id2label must be an object, not {labels!r:.80}")
    return {
        "labels": len(labels or ()) or config.get("num_labels") or 2,
        "head_bias": task[1] == "TokenClassification",
        "tied_embeddings": False,
    }


def config_from_model(model: Model) -> dict[str, Any]:
    """Return the arguments of transformers' `AutoConfig.for_model` that build this shape.

    Of a multimodal model, that is the language model alone.
    """
    from meshwright.spec.families.uniform import MLA_NAMES, VIT_NAMES

    kind, values = model.architecture, vars(model)
    if model.pattern:
        raise InputError(f"transformers cannot build {model.name} from its pattern of layers")
    if model.gated != kind.gated:
        raise InputError(f"transformers has no {model.family} with gated: {model.gated}")
    config = {theirs: values[key] for key, theirs in _NAMES.items()}
    config["model_type"] = model.family
    if model.attention_bias:
        config["attention_bias"] = True
    if model.qk_norm and not kind.qk_norm:
        if model.family != "glm4_moe":
            raise InputError(f"transformers has no {model.family} with QK norms")
        config["use_qk_norm"] = True
    if model.rope_theta and kind.gated and not model.window:
        config["rope_theta"] = model.rope_theta
    if model.norm_eps and kind.gated:
        config["rms_norm_eps"] = model.norm_eps
    if kind.moe:
        config |= _expert_config(model)
    if kind.mla:
        config |= {theirs: values[key] or None for key, theirs in MLA_NAMES.items()}
        del config["head_dim"]
    if kind.encoder:
        config |= {theirs: values[key] for key, theirs in VIT_NAMES.items()}
        config["num_labels"] = config.pop("vocab_size")
    else:
        # The families' default token ids may lie outside a small vocabulary.
        config |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    if model.family == "gpt2":
        config |= {"n_inner": config.pop("intermediate_size"), "n_positions": model.positions}
    if model.family == "mpt":
        config["expansion_ratio"] = config.pop("intermediate_size") // model.hidden
    if model.window or model.family == "mistral":
        config["sliding_window"] = model.window or None
    if model.window and model.family.startswith("qwen"):
        full = model.layers - model.window_layers
        config |= {"use_sliding_window": True, "max_window_layers": full}
    return config


def _expert_config(model: Model) -> dict[str, Any]:
    config: dict[str, Any] = {"num_experts_per_tok": model.top_k}
    if model.family in ("mixtral", "minimax_m2", "gpt_oss", "olmoe"):
        count = "num_experts" if model.family == "olmoe" else "num_local_experts"
        return config | {count: model.experts, "intermediate_size": model.expert_ffn}
    config["moe_intermediate_size"] = model.expert_ffn
    if model.family.startswith("qwen"):
        config |= {"num_experts": model.experts, "mlp_only_layers": [*range(model.dense_layers)]}
        if model.architecture.shared_gate:
            config["shared_expert_intermediate_size"] = model.shared_experts * model.expert_ffn
        return config
    return config | {
        "n_routed_experts": model.experts,
        "n_shared_experts": model.shared_experts,
        "first_k_dense_replace": model.dense_layers,
        "n_group": 1,
        "topk_group": 1,
    }
