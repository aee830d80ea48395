"""TRL's side of compare.py. `unpadded` runs one example a pass, its fastest correct batching on a CPU."""

import json
import sys

import datasets
import torch
import transformers
import trl
from rewards import digits

task = json.loads(sys.argv[1])
work, batch = task["work"], task["batch"]


class Report(transformers.TrainerCallback):
    def on_log(self, args: object, state: transformers.TrainerState, control: object, logs: dict, **_: object) -> None:
        if "loss" in logs:
            length = {"completion_length": logs["completions/mean_length"]} if work == "grpo" else {}
            print(json.dumps({"loss": logs["loss"], "examples": batch, **length}), flush=True)


with open(task["rows"]) as lines:
    rows = datasets.Dataset.from_list([json.loads(line) for line in lines])
settings = {
    "per_device_train_batch_size": 1 if task["unpadded"] else batch,
    "gradient_accumulation_steps": batch if task["unpadded"] else 1,
    "learning_rate": task["rate"],
    "lr_scheduler_type": "constant",
    "num_train_epochs": 1,
    "bf16": False,
    "gradient_checkpointing": False,
    "use_cpu": True,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "model_init_kwargs": {"dtype": torch.float32},
}
common = {"model": task["model"], "callbacks": [Report()]}
if work == "dpo":
    trainer = trl.DPOTrainer(args=trl.DPOConfig(**settings, beta=task["beta"]), train_dataset=rows, **common)
elif work == "grpo":
    settings |= {"per_device_train_batch_size": 4 * batch, "num_generations": 4}
    config = trl.GRPOConfig(**settings, max_completion_length=task["new_tokens"])
    trainer = trl.GRPOTrainer(args=config, reward_funcs=digits, train_dataset=rows, **common)
else:
    rows = rows.select_columns("input_ids") if work == "dense" else rows
    trainer = trl.SFTTrainer(
        args=trl.SFTConfig(**settings, train_sampling_strategy="sequential"), train_dataset=rows, **common
    )
trainer.train()
