import json
import shlex
import subprocess

import pytest

from tests import tiny
from tests.command import PODTUNE
from tests.inprocess import podtune_here
from tpu_engine.generation.graders import functions
from tpu_engine.recipe import load_recipe
from tpu_engine.storage import runs

COMMON = """--repo_id meta-llama/Llama-3.1-8B-Instruct --attn_mechanism vanilla --total_batch_size 32
--learning_rate 1e-6 --learning_rate_end 6e-7 --log_steps 50 --shuffle_train_dataset --report_steps 10
--progress_bar_type tqdm --num_train_epochs 3 --auto_shard_states --optimizer lion --scheduler linear
--do_last_save --save_steps 1000 --use_wandb"""


def printed(tmp_path, line):
    """The recipe that --print-recipe shows, read back, and the command's stderr."""
    words = [PODTUNE, *shlex.split(line), "--print-recipe"]
    done = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path, check=True)
    (tmp_path / "printed.yaml").write_text(done.stdout)
    return load_recipe(tmp_path / "printed.yaml"), done.stderr


@pytest.mark.parametrize("dash", "_-")
def test_a_dpo_line_in_either_spelling(tmp_path, dash):
    line = f"""dpo {COMMON} --dataset_name a/b --dataset_split "train[:90%]" --refrence_model_repo_id big/one
    --beta 0.08 --loss_type hinge --max_length 512 --max_prompt_length 100 --ref_model_sync_steps 128
    --sharding_axis -1,2,1,1"""
    recipe, said = printed(tmp_path, line.replace("_", dash))
    assert recipe.dpo.model_dump(exclude_defaults=True) == {"beta": 0.08, "loss": "hinge", "reference": "big/one"}
    assert "only with --sync_ref_model" in said
    assert recipe.train.model_dump(exclude_defaults=True) == {
        "batch_size": 32,
        "epochs": 3,
        "optimizer": "lion",
        "learning_rate": 1e-6,
        "learning_rate_end": 6e-7,
        "schedule": "linear",
        "save_every": 1000,
        "log_every": 10,
    }
    data = recipe.data
    assert (data.train[0].split, data.max_length, data.max_prompt_length) == ("train[:90%]", 512, 100)
    assert not data.packing and recipe.wandb and recipe.model.attention == "vanilla"
    assert recipe.compute.mesh.sizes(8) == {"dp": 4, "fsdp": 2, "tp": 1, "sp": 1}


def test_a_gsm8k_line(tmp_path):
    line = f"""gsm8k_grpo {COMMON} --max_prompt_length 2048 --max_completion_length 1024 --beta 0.04 --top_p 0.95
    --top_k 50 --num_return_sequences 8 --xml_reward 0.25 --xml_full_match_reward 0.5 --xml_full_match_reject -1
    --correctness_reward 3 --kv-cache-quantization 8bit"""
    recipe, _ = printed(tmp_path, line)
    grpo, source = recipe.grpo, recipe.data.train[0]
    assert {r.builtin: r.weight for r in grpo.rewards} == {"gsm8k": 3, "xml_tags": 0.25, "xml_format": 1.5}
    assert (grpo.group_size, grpo.beta, grpo.top_k, grpo.top_p, grpo.int8_cache) == (8, 0.04, 50, 0.95, True)
    assert (source.source, source.config, recipe.data.max_length) == ("openai/gsm8k", "main", 3072)
    assert functions.xml_tags(["", "<think>a</think><answer>", "<think><think></answer>"]) == [0, 3, 1]


def test_flags_change_a_recipe_and_switches_take_a_value(tmp_path):
    recipe = tiny.write_project(tmp_path, wandb={})
    found, _ = printed(tmp_path, f"dpo {recipe} --sync_ref_model true --ref_model_sync_steps 8 --use_wandb False")
    assert found.dpo.reference_sync_every == 8 and found.wandb is None
    assert found.data.packing is None and found.train.steps == 6


def test_use_wandb_keeps_a_recipes_section_and_the_cache_may_be_called_int8(tmp_path):
    recipe = tiny.write_project(tmp_path, wandb={"project": "mine", "tags": ["a"]})
    found, _ = printed(tmp_path, f"grpo {recipe} --use_wandb --kv-cache-quantization int8")
    assert (found.wandb.project, found.wandb.tags, found.grpo.int8_cache) == ("mine", ["a"], True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sft --repo_id a/b", "--dataset_name"),
        ("sft quickstart --beta 0.1", "--beta does not apply to sft"),
        ("dpo quickstart --sharding_axis 1,-1", "four numbers"),
        ("dpo quickstart --attn_mechanism ring", "ring"),
        ("orpo quickstart --do_last_save false", "cannot be turned off"),
    ],
)
def test_a_flag_that_cannot_act_is_refused(line, cause):
    assert cause in podtune_here(*line.split(), code=2)["error"]


@pytest.mark.full
@pytest.mark.usefixtures("prefect_server")
def test_flags_alone_train_in_the_files_order(tmp_path):
    tiny.write_model(tmp_path / "model")
    turns = [[{"role": "user", "content": "hi"}, {"role": "assistant", "content": "a" * n}] for n in range(1, 7)]
    tiny.write_rows(tmp_path / "rows.jsonl", [{"chat": row} for row in turns])
    line = """sft --repo_id model --dataset_name rows.jsonl --dataset_text_field chat --total_batch_size 2 --log_steps 2
    --report_steps 1 --num_train_epochs 1 --shuffle_train_dataset False --progress_bar_type json --set data.eval=[]"""
    result = podtune_here(*line.split(), cwd=tmp_path)
    assert result["run_dir"].startswith(str(tmp_path / "podtune-store/runs/model-sft"))
    assert [row["supervised_tokens"] for row in runs.read_metrics(result["run_dir"])] == [5, 9, 13]
    assert [json.loads(text)["step"] for text in result["stderr"].splitlines() if text.startswith("{")] == [2, 3]
