"""A kept checkpoint can answer prompts without being exported."""

from dataclasses import dataclass
from pathlib import Path

from tpu_engine.errors import BadInput
from tpu_engine.models.families import is_for_images
from tpu_engine.models.setup import Weights
from tpu_engine.recipe import Recipe
from tpu_engine.storage import runs, store
from tpu_engine.storage.kept_checkpoints import KeptCheckpoint
from tpu_engine.storage.model_files import cached_folder
from tpu_engine.training.checkpoints import DamagedCheckpoint, UnreachableCheckpoint, read_item
from tpu_engine.weights.convert.model_source import model_digest_of_run
from tpu_engine.weights.export.side_files import write_side_files
from tpu_engine.weights.sharded_model import ShardedModel


@dataclass(frozen=True)
class CheckpointModel:
    checkpoint: KeptCheckpoint
    recipe: Recipe  # This is the recipe of the checkpoint's run.
    converted: str  # The run started from this model.

    @classmethod
    def open(cls, checkpoint: KeptCheckpoint) -> "CheckpointModel":
        checkpoint.require()
        root = checkpoint.run_dir.rsplit("/", 3)[0]  # The recipe's store may have been moved since.
        recipe = runs.read_recipe(checkpoint.run_dir).model_copy(update={"store": root})
        converted = runs.converted_dir(recipe, model_digest_of_run(checkpoint.run_dir))
        if not store.sealed(converted, runs.FORMAT):
            raise BadInput(
                f"{checkpoint.uri} needs {converted}, which is gone or damaged; `podtune convert` makes it again"
            )
        return cls(checkpoint, recipe, converted)

    def weights(self, model: ShardedModel) -> Weights:
        """Load all the model's weights. An adapter stays beside its base, as in training."""
        folder = store.join(self.checkpoint.run_dir, "checkpoints")
        try:
            weights = read_item(folder, self.checkpoint.step, "weights", model.trained())
        except (DamagedCheckpoint, UnreachableCheckpoint) as error:
            raise BadInput(str(error)) from error
        for name, held in model.untrained().items():
            if name in weights:
                weights[name] = weights[name].astype(held.dtype)
        return model.load_frozen(self.converted) | weights

    def side_folder(self, model: ShardedModel) -> Path:
        """Return a folder of the side files that an export would have, with the run's template and stop tokens."""
        source = store.join(self.converted, "source")
        name = store.digest(
            [self.checkpoint.digest(), self.recipe.data.model_dump(mode="json"), is_for_images(model.config)]
        )
        return cached_folder(name, lambda folder: write_side_files(model, source, str(folder), "float32"))
