"""All jobs derive from these records.

A job goes to a host as a file, and events come back. `stages/` has a job for each stage.
"""

from abc import abstractmethod
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

from pydantic import BaseModel, model_validator

from tpu_engine.recipe import Recipe
from tpu_engine.storage import records, store
from tpu_engine.storage.records import StageRecord

Result = TypeVar("Result")

Wheels = dict[str, dict[str, int]]
"""This gives for each wheel, by its package's name, the CRC-32 of each file that it installs."""


class Job(BaseModel, Generic[Result], extra="forbid"):
    """A job is one stage's work, which `python -P -m tpu_engine JOB.json` does. It holds no secret.

    Its handler is the function `run` in the file of `tpu_engine/worker/handlers/` that is named after `stage`.
    """

    takes_steps: ClassVar[bool] = False
    """If true, the job trains, so speed matters more than sparing the host's memory."""

    stage: str
    recipe: Recipe
    code: dict[str, str] = {}  # These are the user's Python files and the modules that they import, by path.

    @model_validator(mode="after")
    def _carry_the_recipes_code(self) -> Self:
        """Carry the user's code to the hosts and give it back to the recipe there, since a recipe's JSON omits it."""
        self.code = self.code or self.recipe.code
        self.recipe = self.recipe.with_code(self.code)
        return self

    @property
    def id(self) -> str:
        """Return the job's id. The same work has the same id, in any process."""
        return f"{self.stage}-{store.digest(self.model_dump(mode='json', exclude={'time_spent'}))}"

    @property
    def output_folder(self) -> str:
        """Return the folder that the job writes to, which is named when a disk fills. It is empty if there is none."""
        return ""

    def prepared_folders(self) -> list[str]:
        """Return the sides of the prepared data that the job reads."""
        return []

    def finished(self) -> Result | None:
        """Return the job's result if the store shows that it need not run again."""
        return None


class Planned(BaseModel):
    """A plan chose these values. Where the recipe says `auto`, the hosts start from them, and may step down."""

    accumulation: int
    remat: str


class RunJob(Job[Result]):
    """Such a job works on one run's model and data. A run's jobs share these fields."""

    grades_answers: ClassVar[bool] = True
    """If true, the job may call the recipe's graders and harness tasks, which a host then tries out first."""

    converted: str
    run_dir: str  # It is empty when only the source model is evaluated.
    train_data: str | None = None
    eval_data: str | None = None
    others: dict[str, str] = {}  # This maps the source of each of the method's other models to its conversion.
    wheels: Wheels = {}  # These are the wheels of compute.packages, if the user's code depends on them.
    task_files: str | None = None  # This is a digest of evaluate.task_folder.
    task_archive: str | None = None  # This is that folder in the store, for jobs that cannot read it where it is.
    planned: Planned | None = None
    has_images: bool = False  # If true, some rows have images, so the models have their towers.

    @classmethod
    def of(cls, other: "RunJob[Any]", **changes: Any) -> Self:
        """Make this stage's job for the run that another job belongs to."""
        shared = {name: getattr(other, name) for name in RunJob.model_fields if name != "stage"}
        return cls(**shared | changes)

    @property
    def has_work(self) -> bool:
        """Tell whether the recipe gives this stage anything to do."""
        return True

    @property
    def output_folder(self) -> str:
        return self.run_dir or self.converted

    def inputs(self) -> list[str]:
        """List the models, the checkpoint and the prepared data that the run is made from."""
        prepared = (self.train_data or self.eval_data or "").rpartition("/")[0]
        used = [self.recipe.model.source, self.converted, prepared, *self.others, *self.others.values()]
        used += filter(None, [self.recipe.model.adapter, self.recipe.train.start_from])
        return [uri for uri in used if uri.startswith(("/", "gs://"))]

    def key(self) -> Any:
        """Return the settings that the stage follows, beyond the run's fingerprint.

        Stored records hold a digest of this. So what a release did not list is added only where a recipe uses it.
        """
        return None

    @abstractmethod
    def finished_record(self) -> StageRecord | None:
        """Find the stage's record in the run's folder, if it still stands."""

    def finished(self) -> Result | None:
        record = self.finished_record() if self.run_dir else None
        return cast(Result, record.result) if record else None

    def whole_record(self, folder: str, read: str | None) -> StageRecord | None:
        """Find the stage's record in `folder`, if it has this key, was made from `read` and has all its files."""
        record = records.load_record(folder, self.stage)
        if record is None or record.inputs != store.digest(self.key()) or record.read != read:
            return None
        return None if records.damage(folder, record) else record
