"""Tunix's side of compare.py, for the dense rows."""

import json
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.sft import peft_trainer

task = json.loads(sys.argv[1])
with open(task["rows"]) as lines:
    batches = np.array([json.loads(line)["input_ids"] for line in lines]).reshape(-1, task["batch"], 256)
sizes = {"num_layers": 30, "vocab_size": 49152, "embed_dim": 576, "hidden_dim": 1536, "num_heads": 9, "head_dim": 64}
config = llama.ModelConfig(**sizes, num_kv_heads=3, rope_theta=100_000, norm_eps=1e-5, weight_tying=True)
llama.apply_rope = partial(llama.apply_rope, rope_theta=config.rope_theta)  # Its attention does not pass this on.


class Reporting(peft_trainer.PeftTrainer):
    def _buffer_metrics(self, *arguments: object, loss: jax.Array, **options: object) -> object:
        """The public hook hears of a step only when the next has begun."""
        value = loss.compute() if hasattr(loss, "compute") else loss
        print(json.dumps({"loss": float(value), "examples": task["batch"]}), flush=True)
        return super()._buffer_metrics(*arguments, loss=loss, **options)


def model_input(batch: peft_trainer.TrainingInput) -> dict:
    shape = batch.input_tokens.shape
    positions, causal = (
        jnp.broadcast_to(jnp.arange(256), shape),
        jnp.broadcast_to(jnp.tri(256, dtype=bool), (*shape, 256)),
    )
    return {
        "input_tokens": batch.input_tokens,
        "input_mask": batch.input_mask,
        "positions": positions,
        "attention_mask": causal,
    }


mesh = jax.make_mesh((1, 1), ("fsdp", "tp"), (jax.sharding.AxisType.Auto,) * 2)
with mesh:
    model = create_model_from_safe_tensors(task["model"], config, mesh, jnp.float32)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(task["rate"], weight_decay=0))
    trainer = Reporting(model, optimizer, peft_trainer.TrainingConfig(eval_every_n_steps=10**6, max_steps=len(batches)))
    trainer.with_gen_model_input_fn(model_input).train(
        [peft_trainer.TrainingInput(ids, np.ones_like(ids, bool)) for ids in batches]
    )
