"""This maps the common settings of Axolotl, TRL and LLaMA-Factory to ours. Errors and docs/recipe.md both use it."""

from typing import NamedTuple


class ForeignKey(NamedTuple):
    axolotl: str
    trl: str  # These include transformers' and PEFT's own.
    llama_factory: str
    ours: str
    note: str = ""

    @property
    def names(self) -> list[str]:
        return f"{self.axolotl} {self.trl} {self.llama_factory}".split()


WHOLE_BATCH = (
    "Ours is the whole step: their batch for a device, times the devices, times gradient_accumulation_steps. "
    "train.accumulation then divides it into passes, and does not multiply it."
)
FOREIGN_KEYS = [
    ForeignKey("base_model", "model_name_or_path", "model_name_or_path", "model.source"),
    ForeignKey("revision_of_model", "model_revision", "model_revision", "model.revision"),
    ForeignKey("rl", "", "stage", "method"),
    ForeignKey("output_dir", "output_dir", "output_dir", "store", "Each run gets a folder of its own in it."),
    ForeignKey("bf16 fp16", "bf16 fp16", "bf16 fp16", "model.dtype", "It is bfloat16 on an accelerator by default."),
    ForeignKey("flash_attention", "attn_implementation", "flash_attn", "model.attention"),
    ForeignKey("load_in_4bit load_in_8bit", "load_in_4bit load_in_8bit", "quantization_bit", "model.quantize"),
    ForeignKey("adapter", "use_peft", "finetuning_type", "model.lora", "`lora: {}` turns LoRA on."),
    ForeignKey("lora_r", "lora_r r", "lora_rank", "model.lora.rank"),
    ForeignKey("lora_alpha", "lora_alpha", "lora_alpha", "model.lora.alpha"),
    ForeignKey("lora_dropout", "lora_dropout", "lora_dropout", "model.lora.dropout"),
    ForeignKey("lora_target_modules lora_target_linear", "target_modules", "lora_target", "model.lora.targets"),
    ForeignKey("lora_modules_to_save", "modules_to_save", "additional_target", "model.lora.also_train"),
    ForeignKey("peft_use_rslora", "use_rslora", "use_rslora", "model.lora.rslora"),
    ForeignKey("lora_model_dir", "", "adapter_name_or_path", "model.adapter"),
    ForeignKey("tokens", "", "add_special_tokens", "model.add_tokens"),
    ForeignKey("datasets", "dataset_name", "dataset", "data.train"),
    ForeignKey("test_datasets", "", "eval_dataset", "data.eval"),
    ForeignKey("val_set_size", "", "val_size", "data.holdout.share"),
    ForeignKey("sequence_len", "max_length max_seq_length", "cutoff_len", "data.max_length"),
    ForeignKey("", "truncation_mode", "", "data.truncation"),
    ForeignKey("sample_packing", "packing", "packing neat_packing", "data.packing", "It is on by default."),
    ForeignKey("chat_template", "chat_template_path", "template", "data.chat_template", "Absent, it is the model's."),
    ForeignKey("chat_template_kwargs", "chat_template_kwargs", "", "data.chat_options"),
    ForeignKey(
        "micro_batch_size",
        "per_device_train_batch_size",
        "per_device_train_batch_size",
        "train.batch_size",
        WHOLE_BATCH,
    ),
    ForeignKey(
        "gradient_accumulation_steps",
        "gradient_accumulation_steps",
        "gradient_accumulation_steps",
        "train.batch_size",
        WHOLE_BATCH,
    ),
    ForeignKey("num_epochs", "num_train_epochs", "num_train_epochs", "train.epochs"),
    ForeignKey("max_steps", "max_steps", "max_steps", "train.steps"),
    ForeignKey("learning_rate", "learning_rate", "learning_rate", "train.learning_rate"),
    ForeignKey("lr_scheduler", "lr_scheduler_type", "lr_scheduler_type", "train.schedule"),
    ForeignKey("warmup_steps", "warmup_steps", "warmup_steps", "train.warmup_steps"),
    ForeignKey("warmup_ratio", "warmup_ratio", "warmup_ratio", "train.warmup_ratio"),
    ForeignKey("optimizer", "optim", "optim", "train.optimizer"),
    ForeignKey("adam_beta1 adam_beta2", "adam_beta1 adam_beta2", "adam_beta1 adam_beta2", "train.betas"),
    ForeignKey("weight_decay", "weight_decay", "weight_decay", "train.weight_decay"),
    ForeignKey("max_grad_norm", "max_grad_norm", "max_grad_norm", "train.max_grad_norm"),
    ForeignKey("gradient_checkpointing", "gradient_checkpointing", "disable_gradient_checkpointing", "train.remat"),
    ForeignKey("save_steps", "save_steps", "save_steps", "train.save_every"),
    ForeignKey("save_total_limit", "save_total_limit", "save_total_limit", "train.keep_checkpoints"),
    ForeignKey("logging_steps", "logging_steps", "logging_steps", "train.log_every"),
    ForeignKey(
        "resume_from_checkpoint",
        "resume_from_checkpoint",
        "resume_from_checkpoint",
        "train.start_from",
        "That is for going on from another run. A stopped run resumes by itself.",
    ),
    ForeignKey("eval_steps", "eval_steps", "eval_steps", "evaluate.every"),
    ForeignKey("load_best_model_at_end", "load_best_model_at_end", "load_best_model_at_end", "evaluate.keep_best"),
    ForeignKey("metric_for_best_model", "metric_for_best_model", "metric_for_best_model", "evaluate.best_by"),
    ForeignKey("early_stopping_patience", "", "early_stopping_steps", "evaluate.patience"),
    ForeignKey("rl_beta", "beta", "pref_beta", "dpo.beta", "ORPO, KTO and GRPO have a `beta` in their own sections."),
    ForeignKey("", "loss_type", "pref_loss", "dpo.loss", "For GRPO it is grpo.loss."),
    ForeignKey("", "sync_ref_model ref_model_sync_steps", "", "dpo.reference_sync_every"),
    ForeignKey("", "center_rewards_coefficient", "", "reward.center"),
    ForeignKey("", "num_iterations", "", "grpo.iterations"),
    ForeignKey("", "importance_sampling_level", "", "grpo.ratio"),
    ForeignKey("", "mask_truncated_completions", "", "grpo.mask_truncated"),
    ForeignKey("", "environment_factory", "", "grpo.environment"),
    ForeignKey("", "max_tool_calling_iterations", "", "grpo.max_turns", "It counts the last turn too, so add 1."),
    ForeignKey("num_generations", "num_generations", "", "grpo.group_size"),
    ForeignKey("reward_funcs", "reward_funcs reward_weights", "", "grpo.rewards"),
    ForeignKey(
        "deepspeed fsdp_config", "deepspeed fsdp_config", "deepspeed", "compute.mesh", "By default all is sharded."
    ),
    ForeignKey("wandb_project", "report_to", "report_to", "wandb", "There is also `tensorboard: {}`."),
    ForeignKey("hub_model_id", "hub_model_id push_to_hub", "export_hub_model_id", "publish.repo"),
    ForeignKey("", "hub_private_repo", "", "publish.private"),
]


def hint_for(key: str) -> str | None:
    """Say what to write in place of another tool's key."""
    for entry in FOREIGN_KEYS:
        if key in entry.names:
            return f"in a recipe, that is {entry.ours}" + (f". {entry.note}" if entry.note else "")
    return None
