"""Qwen4, dense or sparse, has Qwen3.5's layers on four residual streams.

Its attention sees the keys that an indexer picks. Up to the indexer's budget that is all of them, so longer sequences
are refused, and the indexer's weights are only carried to the export.
"""

from dataclasses import replace

from tpu_engine.data.model_facts import PositionLimit
from tpu_engine.models.families import llama_like, qwen3_5, qwen_towers
from tpu_engine.models.families.definition import Family, Modules
from tpu_engine.models.families.multimodal import with_towers
from tpu_engine.models.layers.kind import LayerKind
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.models.spec.block import Streams
from tpu_engine.models.spec.config_values import Config, require

INDEXER = r"\.self_attn\.indexer\."


def _on_streams(config: Config, feed_forward: LayerKind) -> Architecture:
    delta_net = replace(
        qwen3_5.read_delta_net(config), gate_activation=config["output_gate_type"] or config["hidden_act"]
    )
    mixers = {"indexed_attention": qwen3_5.read_attention(config), "linear_attention": delta_net}
    return replace(
        qwen3_5.hybrid(config, mixers, feed_forward),
        streams=Streams(config["hc_count"], config["hc_lowrank"]),
        exact_limit=PositionLimit(
            config["indexer_budget"], "indexer_budget, past which its attention is not implemented"
        ),
    )


def dense(config: Config) -> Architecture:
    return _on_streams(config, llama_like.read_mlp(config))


def sparse(config: Config) -> Architecture:
    require(config, ple_layer_ids=([],))
    return _on_streams(config, qwen3_5.read_experts(config, renormalised=config["norm_topk_prob"]))


def _gates(ours: str, theirs: str) -> Modules:
    names = {
        "norm": "hc_norm",
        "read_down": "input_mix_weight_down",
        "read_up": "input_mix_weight_up",
        "write": "block_inject_weight",
    }
    return {f"{ours}_{name}": f"{theirs}.{module}" for name, module in names.items()}


STREAM_MODULES = {
    **llama_like.layer_modules(**_gates("attn", "attn_hyper_connection")),
    **llama_like.layer_modules(**_gates("delta", "attn_hyper_connection")),
    **llama_like.layer_modules(**_gates("mlp", "mlp_hyper_connection")),
    **_gates("final", "model.hyper_connection_mixer"),
    "norm": "model.hyper_connection_mixer.hc_norm",
}


def _like(earlier: Family) -> Family:
    assert isinstance(earlier.modules, dict)
    return replace(earlier, modules=earlier.modules | STREAM_MODULES, carried=(*earlier.carried, INDEXER))


DENSE = replace(_like(qwen3_5.DENSE), architecture=dense, classes="Qwen4Text")
SPARSE = replace(_like(qwen3_5.SPARSE), architecture=sparse, classes="Qwen4MoeText")

FAMILIES = {
    "qwen4": with_towers(DENSE, "Qwen4", qwen_towers.QWEN3_5),
    "qwen4_text": qwen3_5.without_tower(DENSE),
    "qwen4_moe": with_towers(SPARSE, "Qwen4Moe", qwen_towers.QWEN3_5),
    "qwen4_moe_text": qwen3_5.without_tower(SPARSE),
}
