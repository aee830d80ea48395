"""TRL's own trainers, given our tokens in their usual layout: a padded row for each answer."""

import runpy
import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import (
    DistillationConfig,
    DistillationTrainer,
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    KTOConfig,
    KTOTrainer,
    RewardConfig,
    RewardTrainer,
    RLOOConfig,
    RLOOTrainer,
)
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from tests.reference import causal

DUMMY = [{"prompt": "a", "chosen": "b", "rejected": "c"}] * 8


def build(trainer, config, folder, settings, model=None, **options):
    common = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
    arguments = config(tempfile.mkdtemp(), **common, **settings)
    tokenizer, model = AutoTokenizer.from_pretrained(folder), model or causal.load(folder)
    return trainer(model, args=arguments, processing_class=tokenizer, train_dataset=Dataset.from_list(DUMMY), **options)


def padded(sides, name, fill=0, side="right"):
    rows = [torch.tensor(example[name]) for example in sides]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=fill, padding_side=side)


def mask(sides, name="ids", side="right"):
    return padded([{name: [1] * len(example[name])} for example in sides], name, side=side)


def with_gradient(loss, model):
    loss.backward()
    return loss.item(), {name: weight.grad.numpy() for name, weight in model.named_parameters()}


def dpo(folder, reference, pairs, settings):
    trainer = build(DPOTrainer, DPOConfig, folder, settings, ref_model=causal.load(reference))
    sides = [pair[side] for side in (0, 1) for pair in pairs]
    inputs = {"input_ids": padded(sides, "ids"), "attention_mask": mask(sides)}
    inputs["completion_mask"] = padded(sides, "supervised").long()
    return with_gradient(trainer.compute_loss(trainer.model, inputs), trainer.model)


def orpo(folder, pairs, settings):
    return on_labelled_pairs(
        build(ORPOTrainer, ORPOConfig, folder, {"remove_unused_columns": False, **settings}), pairs
    )


def simpo(folder, pairs, settings):
    settings = {"remove_unused_columns": False, "loss_type": "simpo", "cpo_alpha": 0.0, **settings}
    return on_labelled_pairs(build(CPOTrainer, CPOConfig, folder, settings), pairs)


def on_labelled_pairs(trainer, pairs):
    inputs = {}
    for name, sides in zip(("chosen", "rejected"), zip(*pairs, strict=True), strict=True):
        ids = padded(sides, "ids")
        labels = ids.masked_fill(~padded(sides, "supervised"), -100)
        inputs |= {f"{name}_input_ids": ids, f"{name}_attention_mask": mask(sides), f"{name}_labels": labels}
    return with_gradient(trainer.get_batch_loss_metrics(trainer.model, inputs)[0], trainer.model)


def reward(folder, pairs, margins, settings):
    model = causal.load(folder, kind=AutoModelForSequenceClassification)
    pad = model.config.pad_token_id
    model.get_input_embeddings().padding_idx = None  # PyTorch would freeze that row, which also ends each turn here.
    trainer = build(RewardTrainer, RewardConfig, folder, settings, model)
    sides = [pair[side] for side in (0, 1) for pair in pairs]
    inputs = {"input_ids": padded(sides, "ids", pad), "attention_mask": mask(sides), "margin": torch.tensor(margins)}
    return with_gradient(trainer.compute_loss(trainer.model, inputs), trainer.model)


@torch.no_grad()
def classify(folder, conversations, adapter=None, **options):
    """As a user would score with the export: its own template, tokenizer and padding."""
    model = causal.load(options.pop("base", folder), adapter, AutoModelForSequenceClassification, **options)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return (
        model(**tokenizer.apply_chat_template(conversations, padding=True, return_tensors="pt")).logits[:, 0].tolist()
    )


def grpo(folder, answers, settings):
    """Each answer has prompt, ids, advantage, and the sampler's and the reference's log-probabilities."""
    trainer = build(GRPOTrainer, GRPOConfig, folder, settings, reward_funcs=lambda completions, **_: [0.0])
    trainer.current_gradient_accumulation_steps = 1
    inputs = {
        "prompt_ids": padded(answers, "prompt", side="left"),
        "prompt_mask": mask(answers, "prompt", "left"),
        "completion_ids": padded(answers, "ids"),
        "completion_mask": mask(answers),
        "advantages": torch.tensor([answer["advantage"] for answer in answers]),
        "old_per_token_logps": padded(answers, "sampled"),
        "ref_per_token_logps": padded(answers, "reference"),
    }
    inputs["completion_mask"] *= torch.tensor([[answer["is_trained"]] for answer in answers])
    inputs["num_items_in_batch"] = inputs["completion_mask"].sum()
    return with_gradient(trainer.compute_loss(trainer.model, inputs), trainer.model)


def rloo(folder, groups, settings):
    """TRL's advantages for groups of answers with their rewards, and its gradient for them."""
    answers = [answer for group in groups for answer in group]
    rewards = [answer["reward"] for answer in answers]
    settings = {"num_generations": len(groups[0]), "per_device_train_batch_size": len(answers), **settings}
    trainer = build(RLOOTrainer, RLOOConfig, folder, settings, reward_funcs=lambda completions, **_: rewards)
    trainer.model.train()
    prompts, ids = [answer["prompt"] for answer in answers], [answer["ids"] for answer in answers]
    trainer._generate = lambda _: (prompts, ids, ["text"] * len(answers))
    inputs = trainer._generate_and_score_completions([{"prompt": "a"} for _ in answers])
    return inputs["advantages"].tolist(), with_gradient(trainer.compute_loss(trainer.model, inputs), trainer.model)


def kto(folder, start, examples, settings):
    """`folder` has the policy. Each example also has its label, and its tokens with a mismatched answer."""
    trainer = build(KTOTrainer, KTOConfig, folder, settings, ref_model=causal.load(start))
    inputs = {"label": torch.tensor([example["desirable"][0] for example in examples])}
    for theirs, ours in (("", ""), ("KL_", "mismatched_")):
        inputs[f"{theirs}input_ids"] = padded(examples, f"{ours}ids")
        inputs[f"{theirs}attention_mask"] = mask(examples)
        inputs[f"{theirs}completion_mask"] = padded(examples, f"{ours}supervised").long()
    return with_gradient(trainer.compute_loss(trainer.model, inputs), trainer.model)


def distill(folder, teacher, answers, settings):
    trainer = build(DistillationTrainer, DistillationConfig, folder, settings, teacher_model=causal.load(teacher))
    inputs = {
        "prompt_ids": padded(answers, "prompt", side="left"),
        "prompt_mask": mask(answers, "prompt", "left"),
        "completion_ids": padded(answers, "ids"),
        "completion_mask": mask(answers),
    }
    return with_gradient(trainer.compute_loss(trainer.model, inputs), trainer.model)


def dpo_steps(folder, steps, rate, beta):
    def gaps(model, pairs):
        return torch.stack(
            [causal.token_log_probs(model, a).sum() - causal.token_log_probs(model, b).sum() for a, b in pairs]
        )

    def loss(model, pairs):
        with torch.no_grad():
            before = gaps(start, pairs)
        return -torch.nn.functional.logsigmoid(beta * (gaps(model, pairs) - before)).mean()

    start = causal.load(folder)
    return causal.train(folder, steps, rate, step_loss=loss)


def episodes(folder, file, rows, script, settings):
    """TRL's own loop on scripted turns: each episode's messages, tokens and advantage, and the loss and gradient."""
    code = runpy.run_path(file)
    size = len(script) // len(rows)
    seen = []

    def spy(completions, **_):
        seen.extend(completions)
        return [None] * len(completions)

    options = {"tools": [code["add"], code["tide"]], "environment_factory": code["Berths"]}
    settings = {"num_generations": size, "per_device_train_batch_size": len(script), **settings}
    rewards = [code["says_answer"], code["few_messages"], spy]
    trainer = build(GRPOTrainer, GRPOConfig, folder, settings, reward_funcs=rewards, **options)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    begun = []
    left = [list(turns) for turns in script]

    def next_turns(prompts, *_, **__):
        if not begun:
            begun.extend(prompt + turns[0] for prompt, turns in zip(prompts, script, strict=True))
            return [turns.pop(0) for turns in left], None, None
        numbers = [next(n for n, start in enumerate(begun) if ids[: len(start)] == start) for ids in prompts]
        return [left[number].pop(0) for number in numbers], None, None

    trainer._generate_single_turn = next_turns
    inputs = trainer._generate_and_score_completions([row for row in rows for _ in range(size)])
    found = []
    for number, messages in enumerate(seen):
        is_token = inputs["completion_mask"][number].bool()
        found.append(
            {
                "messages": messages,
                "prompt": inputs["prompt_ids"][number][inputs["prompt_mask"][number].bool()].tolist(),
                "ids": inputs["completion_ids"][number][is_token].tolist(),
                "mask": inputs["tool_mask"][number][is_token].bool().tolist(),
                "advantage": inputs["advantages"][number].item(),
            }
        )
    return found, with_gradient(trainer.compute_loss(trainer.model, inputs), trainer.model)
