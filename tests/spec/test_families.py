"""The native readers against transformers, and their models through the planner."""

import json
import random
from dataclasses import replace

import pytest
from click.testing import CliRunner

from meshwright.base.errors import InputError
from meshwright.cli import main
from meshwright.spec.families.config import ModelConfig, NoNativeReaderError, transformers_defaults
from meshwright.spec.families.shared import readers
from meshwright.spec.hf_config import model_from_config
from meshwright.spec.layers.attention import Attention
from meshwright.spec.layers.interface import WHOLE
from meshwright.spec.shapes import model_from_shape, reshape

BOTH = [False, True]
# Each key with the values that a random config chooses from.
TEXT = {"num_hidden_layers": [4, 7], "hidden_size": [64, 96], "num_attention_heads": [4, 8]}
TEXT |= {"num_key_value_heads": [2, 4], "head_dim": [16, 32], "intermediate_size": [80, 112]}
TEXT |= {"vocab_size": [300], "pad_token_id": [0], "tie_word_embeddings": BOTH}
TEXT |= {"attention_bias": BOTH}
ROUTED = {"num_experts_per_tok": [1, 2], "moe_intermediate_size": [24, 40]}
QWEN = TEXT | ROUTED | {"num_experts": [4, 6], "shared_expert_intermediate_size": [48, 56]}
QWEN |= {"decoder_sparse_step": [1, 2], "mlp_only_layers": [[], [0], [1, 2]]}
DELTA = {"linear_num_key_heads": [2, 4], "linear_key_head_dim": [8, 16]}
DELTA |= {"linear_conv_kernel_dim": [2, 4], "full_attention_interval": [2, 3]}
LLAMA4 = TEXT | {"interleave_moe_layer_step": [1, 2], "moe_layers": [None, [0, 3]]}
GEMMA4 = TEXT | ROUTED | {"num_experts": [4], "top_k_experts": [2], "enable_moe_block": BOTH}
GEMMA4 |= {"attention_k_eq_v": BOTH, "num_global_key_value_heads": [None, 1]}
GEMMA4 |= {"num_hidden_layers": [8, 13], "num_kv_shared_layers": [0, 2]}
GEMMA4 |= {"use_double_wide_mlp": BOTH, "hidden_size_per_layer_input": [0, 8]}
NEMOTRON = TEXT | ROUTED | {"hybrid_override_pattern": ["M-M*-", "MEM*E"], "use_bias": BOTH}
NEMOTRON |= {"moe_latent_size": [None, 16], "use_conv_bias": BOTH, "n_groups": [1, 4]}
TOWER = {"num_hidden_layers": [2, 3], "intermediate_size": [72, 88], "patch_size": [14, 16]}
QWEN_TOWER = {"depth": [2, 3], "spatial_merge_size": [1, 2], "temporal_patch_size": [1, 2]}
TIED = {"tie_word_embeddings": BOTH}
PROJECTED = TIED | {"multimodal_projector_bias": BOTH, "vision_feature_layer": [-1, [0, 1]]}
CHOICES = {
    **dict.fromkeys(("llama", "granite", "smollm3"), TEXT | {"mlp_bias": BOTH}),
    **dict.fromkeys(("mistral", "ministral", "ministral3", "qwen2", "phi3"), TEXT),
    "gpt_oss": TEXT | {"num_local_experts": [4], "num_experts_per_tok": [2]},
    "minimax": TEXT | {"num_local_experts": [4]},
    "minimax_m2": TEXT | {"num_local_experts": [4], "num_experts_per_tok": [2]},
    "glm4_moe": TEXT | ROUTED | {"n_routed_experts": [4], "use_qk_norm": BOTH},
    "qwen2_moe": QWEN | {"qkv_bias": BOTH},
    "qwen3_moe": QWEN,
    "qwen3_next": QWEN | DELTA,
    "nemotron_h": NEMOTRON,
    "mamba2": TIED | {"num_hidden_layers": [2], "n_groups": [1, 8], "use_bias": BOTH},
    "qwen3_5": TIED | {"text_config": TEXT | DELTA, "vision_config": QWEN_TOWER},
    "qwen3_5_moe": TIED | {"text_config": QWEN | DELTA, "vision_config": QWEN_TOWER},
    "qwen2_vl": TIED | {"text_config": TEXT | {"head_dim": []}, "vision_config": QWEN_TOWER},
    "llama4": TIED | {"text_config": LLAMA4, "vision_config": TOWER},
    "gemma3": TIED | {"text_config": TEXT, "vision_config": TOWER | {"vision_use_head": BOTH}},
    "gemma4": TIED | {"text_config": GEMMA4, "vision_config": TOWER},
    "mistral3": PROJECTED | {"text_config": TEXT, "vision_config": TOWER},
    "llava": PROJECTED | {"text_config": TEXT, "vision_config": TOWER},
}
LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64}
LLAMA |= {"num_attention_heads": 4, "intermediate_size": 128, "vocab_size": 99}


def drawn(choices, rng):
    return {
        key: drawn(values, rng) if isinstance(values, dict) else rng.choice(values)
        for key, values in choices.items()
        if values
    }


def built(config, auto="AutoModelForCausalLM"):
    """Return the parameters that transformers builds, and the config as it would save it."""
    import torch
    import transformers

    parsed = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    if hasattr(parsed, "vision_config"):
        auto = "AutoModelForImageTextToText"
    with torch.device("meta"):
        model = getattr(transformers, auto).from_config(parsed)
    return sum(each.numel() for each in model.parameters()), json.loads(parsed.to_json_string())


@pytest.mark.parametrize("kind", CHOICES)
def test_a_reader_counts_exactly_what_transformers_builds(kind):
    rng = random.Random(kind)
    for _ in range(4):
        config = drawn(CHOICES[kind], rng) | {"model_type": kind}
        parameters, saved = built(config)
        for written in (config, saved):
            model = model_from_config(written, kind)
            assert (model.parameters, model.traced) == (parameters, ""), config
        assert model_from_shape(json.loads(json.dumps(model.as_shape()))) == model


def test_the_defaults_are_those_of_transformers():
    from transformers import CONFIG_MAPPING

    for kind, defaults in transformers_defaults().items():
        if kind in CONFIG_MAPPING:
            theirs = {key: getattr(CONFIG_MAPPING[kind], key) for key in defaults}
            assert json.loads(json.dumps(theirs)) == defaults, kind


@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification"])
def test_a_classifier_has_no_language_head(task):
    config = LLAMA | {"architectures": [f"LlamaFor{task}"], "tie_word_embeddings": True}
    config |= {"num_labels": 3}
    model = model_from_config(config, "judge")
    assert model.parameters == built(config, f"AutoModelFor{task}")[0]
    assert model.head.outputs == 3


@pytest.mark.parametrize(
    "change",
    [
        {"per_layer_config": {"0": {"intermediate_size": 8}}},
        {"layer_types": ["linear_attention"] * 2},
        {"model_type": "gemma2", "use_bidirectional_attention": True},
        {"model_type": "gemma4", "audio_config": {"hidden_size": 8}},
        {"model_type": "llava", "text_config": {}, "vision_config": {"model_type": "pixtral"}},
    ],
)
def test_a_key_that_no_reader_understands_is_left_to_the_tracer(change):
    config = LLAMA | change
    with pytest.raises(NoNativeReaderError):
        readers()[config["model_type"]](ModelConfig.of(config["model_type"], config))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_local_experts": 8}, "which the llama architecture lacks"),
        ({"architectures": ["LlamaForRewardModel"]}, "head of a LlamaForRewardModel"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "MX"}, "made of M, E"),
        ({"model_type": "qwen3_next", "layer_types": ["full_attention"]}, "lists 1 layers, not 2"),
        ({"model_type": "qwen3_5", "text_config": {"head_dim": -1}}, "text_config.head_dim must"),
    ],
)
def test_a_config_that_contradicts_itself_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        model_from_config(LLAMA | change, "bad")


@pytest.mark.parametrize("seq_len", [5, 16, 40, 64])
def test_chunked_attention_scores_the_keys_of_a_querys_own_chunk(seq_len):
    layer = Attention(hidden=8, heads=1, kv_heads=1, head_dim=8, window=16, chunked=True)
    by_query = [position % 16 + 0.5 for position in range(seq_len)]
    assert layer.attended_keys(seq_len) == pytest.approx(sum(by_query) / seq_len)


def test_a_recurrent_layer_keeps_a_state_that_does_not_grow():
    model = model_from_config({"model_type": "qwen3_next"}, "next")
    delta, full = model.blocks[0].layers[0], model.blocks[1].layers[0]
    assert delta.cache(WHOLE, 10) == delta.cache(WHOLE, 10**6)
    assert delta.cache(replace(WHOLE, tp=4), 10).elements == (2 * 32 * 128**2 + 4 * 8192) / 4
    assert full.cache(WHOLE, 1000).elements == 1000 * 2 * 2 * 256


def test_a_shrunk_hybrid_is_the_model_of_the_shrunk_config():
    config = {"model_type": "qwen3_next", "decoder_sparse_step": 2}
    shrunk = reshape(model_from_config(config, "next"), {"layers": 6, "experts": 16})
    expected = model_from_config(config | {"num_hidden_layers": 6, "num_experts": 16}, "next")
    assert (shrunk.parameters, shrunk.moe_layers) == (expected.parameters, 3)


def planned(config, folder, *options):
    (folder / "config.json").write_text(json.dumps(config))
    arguments = ["plan", "--model", str(folder), "--device", "h200", "--gpus", "64", *options]
    return CliRunner().invoke(main, arguments)


@pytest.mark.parametrize(
    ("config", "flow"),
    [
        ({"model_type": "qwen3_5_moe"}, "grpo"),
        ({"model_type": "gemma4", "text_config": {"num_kv_shared_layers": 12}}, "sft"),
        ({"model_type": "llama4"}, "train"),
        ({"model_type": "nemotron_h", "moe_latent_size": 1024}, "ppo"),
    ],
)
def test_a_hybrid_is_planned(tmp_path, config, flow):
    result = planned(config, tmp_path, "--flow", flow)
    assert result.exit_code == 0, result.output
    assert f" of {tmp_path.name} on " in result.output


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"model_type": "qwen3_next"}, ["--engine", "megatron"], "cannot describe"),
        ({"mlp_bias": True}, ["--engine", "megatron"], "layers differ"),
        (
            {"architectures": ["XForSequenceClassification"]},
            ["--engine", "deepspeed"],
            "classifier",
        ),
        ({"architectures": ["XForSequenceClassification"]}, ["--flow", "grpo"], "classifier"),
    ],
)
def test_a_model_is_never_run_as_another(tmp_path, change, options, message):
    result = planned(LLAMA | change, tmp_path, *options)
    assert result.exit_code == 2
    assert message in result.output
