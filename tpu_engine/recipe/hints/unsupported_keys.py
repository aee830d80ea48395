"""These settings of PEFT, TRL, transformers, Axolotl and LLaMA-Factory have no counterpart in a recipe.

Errors and docs/recipe.md both use the table.
"""

from fnmatch import fnmatchcase
from typing import NamedTuple


class Unsupported(NamedTuple):
    names: str  # These are parted by spaces, and `*` stands for any text.
    reason: str


UNSUPPORTED_KEYS = [
    Unsupported("use_dora peft_use_dora dora", "podtune has LoRA and rsLoRA, and no DoRA."),
    Unsupported(
        "use_qalora qalora_* use_bdlora alora_* velora_* monteclora_* arrow_config kasa_config loraplus_* relora* "
        "lisa_* use_galore galore_* use_badam *layer_replication",
        "podtune trains every weight, or plain LoRA or rsLoRA.",
    ),
    Unsupported(
        "*init_lora_weights pissa_* loftq_* eva_config corda_config astra_config lora_ga_config",
        "A new adapter always starts with a random A and a zero B.",
    ),
    Unsupported("rank_pattern alpha_pattern", "The rank and alpha are the same in every layer."),
    Unsupported(
        "*layers_to_transform *layers_pattern exclude_modules unfrozen_parameters freeze_trainable_*",
        "model.lora.targets chooses layers by name, in every block.",
    ),
    Unsupported("bias lora_bias", "An adapter has no bias, and leaves the model's frozen."),
    Unsupported(
        "peft_type *task_type *fan_in_fan_out inference_mode peft_version", "podtune works that out from the model."
    ),
    Unsupported("bnb_* use_bnb_* gptq", "model.quantize has podtune's own int8 and int4."),
    Unsupported("neftune_*", "podtune adds no noise to embeddings."),
    Unsupported("label_smoothing_factor", "The supervised loss is plain cross-entropy."),
    Unsupported(
        "train_on_inputs train_on_prompt completion_only_loss assistant_only_loss",
        "Of a conversation or a prompt with its answer, the answers are trained on; of plain text, all.",
    ),
    Unsupported(
        "adam_epsilon optim_args lr_scheduler_kwargs",
        "For other settings than those of `train`, give train.optimizer as FILE.py:FUNCTION.",
    ),
    Unsupported(
        "loss_weights rpo_alpha ld_alpha simpo_gamma cpo_alpha f_divergence_type f_alpha_* use_weighting discopop_tau "
        "ref_model_mixup_alpha delta entropy_* top_entropy_quantile sapo_* vespo_*",
        "For another loss than the built-in ones, give method as FILE.py:NAME.",
    ),
    Unsupported("min_p repetition_penalty generation_kwargs", "The sampler has temperature, top_k and top_p."),
    Unsupported("use_vllm vllm vllm_*", "podtune samples on the devices that train."),
    Unsupported(
        "torch_* tf32 use_liger_* liger_* use_unsloth* unsloth_* xformers_attention ddp_* dataloader_* local_rank",
        "It is a setting of PyTorch, and podtune trains in JAX.",
    ),
    Unsupported("trust_remote_code", "podtune runs no code of a model's repository."),
    Unsupported(
        "eval_strategy evaluation_strategy save_strategy logging_strategy evals_per_epoch saves_per_epoch",
        "evaluate.every, train.save_every and train.log_every count steps.",
    ),
    Unsupported("per_device_eval_batch_size eval_batch_size", "Evaluation has no batch size of its own to set."),
    Unsupported("hub_token hf_hub_token hf_token", "A recipe is stored, so set HF_TOKEN in the environment."),
]


def why_unsupported(key: str) -> str | None:
    """Say what podtune does in place of another tool's setting that it lacks."""
    for entry in UNSUPPORTED_KEYS:
        if any(fnmatchcase(key, name) for name in entry.names.split()):
            return entry.reason
    return None
