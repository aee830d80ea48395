"""EasyDeL's side of compare.py, for the dense rows."""

import json
import sys

import datasets
import easydel
import jax.numpy as jnp

task = json.loads(sys.argv[1])
with open(task["rows"]) as lines:
    ids = [json.loads(line)["input_ids"] for line in lines]


class Reporting(easydel.Trainer):
    def on_step_end(self, state: object, metrics: object, step: int) -> tuple:
        print(json.dumps({"loss": float(metrics.loss), "examples": task["batch"]}), flush=True)
        return state, metrics


model = easydel.AutoEasyDeLModelForCausalLM.from_pretrained(
    task["model"],
    dtype=jnp.float32,
    param_dtype=jnp.float32,
    config_kwargs={"attn_mechanism": "vanilla", "attn_dtype": jnp.float32, "gradient_checkpointing": ""},
)
arguments = easydel.TrainingArguments(
    total_batch_size=task["batch"],
    max_length=256,
    num_train_epochs=1,
    learning_rate=task["rate"],
    weight_decay=0.0,
    clip_grad=1.0,
    shuffle_train_dataset=False,
    use_wandb=False,
    do_last_save=False,
    save_tpu_preemption_checkpoints=False,
    log_grad_norms=False,
    weight_distribution_log_steps=0,
    progress_bar_type="json",
)
rows = datasets.Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * 256] * len(ids)})
Reporting(arguments=arguments, model=model, dataset_train=rows).train()
