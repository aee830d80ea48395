"""A generation is the making of one source's rows. Its prompts, its samples and its rows are each kept by content.

So other graders need no new samples, and an edit that leaves the prompts as they are needs none either.
"""

from dataclasses import dataclass, replace

from filelock import FileLock

from tasks.checks.images import reader_of
from tasks.checks.pinning import Pinned
from tpu_engine.data.audit.records import Yield
from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.chat.prompting import Prompter, as_trained
from tpu_engine.data.chat.tokenizer import recipe_tokenizer
from tpu_engine.data.layouts.with_images import image_digests
from tpu_engine.data.sources.locate import locate
from tpu_engine.data.sources.made import HELD_OUT_FILE, TRAIN_FILE, MadeRows
from tpu_engine.errors import BadInput, SourceChanged
from tpu_engine.generation.synthetic import rows
from tpu_engine.generation.synthetic.grading import read_grades
from tpu_engine.generation.synthetic.questions import DRAFT, QUESTIONS_FILE, QuestionReader, Questions, read_questions
from tpu_engine.generation.synthetic.samples import read_samples
from tpu_engine.methods.registry import method_of
from tpu_engine.methods.user_imports import code_digests
from tpu_engine.models.families import context_limit
from tpu_engine.models.spec.config import read_config
from tpu_engine.protocol.stages.generate import FORMAT, Draws, GradeJob, SampleJob
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.endpoint import JUDGE
from tpu_engine.recipe.generate import Generate
from tpu_engine.storage import store
from tpu_engine.storage.fingerprints import by_content
from tpu_engine.storage.json_lines import read_lines

REVISION = 1  # Raise this when the same source would give other prompts or rows.
SAMPLES_FOR_PAIRS = 4


@dataclass(frozen=True)
class Generation:
    number: int
    pinned: Pinned
    answerer: Pinned | None  # This is the model that answers, with the recipe that it runs under. An endpoint has none.
    questions_folder: str
    questions: Questions

    @property
    def key(self) -> str:
        return f"data.train.{self.number}.generate"

    @property
    def recipe(self) -> Recipe:
        return self.pinned.recipe

    @property
    def settings(self) -> Generate:
        return self.recipe.data.generations[self.number]

    @property
    def draws(self) -> Draws:
        usual_samples = SAMPLES_FOR_PAIRS if method_of(self.recipe).example_type.learns_from_pairs else 1
        asked = self.settings.model_dump(include=set(Draws.model_fields))
        return Draws(**asked | {"samples": self.settings.samples or usual_samples, "seed": self.recipe.seed})

    @property
    def folder(self) -> str:
        """Return the folder of the samples, and of all that is made of them."""
        answerer: list[object] = [self.settings.url, self.settings.model]
        if self.answerer:
            model = self.answerer.recipe.model
            answerer = [self.answerer.model.digest(), model.dtype, model.quantize]
        key = store.digest([REVISION, answerer, self.questions.prompts.digest, self.draws.model_dump()])
        return store.join(self.recipe.store, "generated", key)

    @property
    def samples_folder(self) -> str:
        return store.join(self.folder, "samples")

    @property
    def questions_file(self) -> str:
        return store.join(self.questions_folder, QUESTIONS_FILE)

    @property
    def rows_folder(self) -> str:
        graders = by_content(self.settings.keep, code_digests(self.recipe, self.pinned.code, self.pinned.wheels))
        judge = self.recipe.evaluate.judge
        identity = judge.identity() if judge and JUDGE in self.settings.keep else None
        return store.join(self.folder, store.digest([self.questions_folder.rpartition("/")[2], graders, identity]))

    @property
    def grades_here(self) -> bool:
        """Tell whether this machine grades the samples, so that no host waits for an endpoint."""
        return self.answerer is None or JUDGE in self.settings.keep

    def inputs(self) -> list[str]:
        """List what a run that trains on these rows uses of the store."""
        used = [self.questions_folder, self.folder]
        if self.answerer:
            used += [self.answerer.converted(self.answerer.model), self.answerer.model.source]
        return [uri for uri in used if uri.startswith(("/", "gs://"))]

    def sample_job(self) -> SampleJob:
        assert self.answerer
        return SampleJob(
            recipe=self.answerer.recipe,
            converted=self.answerer.converted(self.answerer.model),
            prompts=self.questions.prompts,
            draws=self.draws,
            folder=self.samples_folder,
        )

    def grade_job(self) -> GradeJob:
        """Make the job that grades the finished samples. If those are ever made again, so are their grades."""
        manifest = store.read_json(store.join(self.samples_folder, store.MANIFEST))
        return GradeJob(
            recipe=self.recipe,
            graders=list(dict.fromkeys(self.settings.keep)),
            questions=self.questions_file,
            samples=self.samples_folder,
            folder=f"{self.rows_folder}-{store.digest(manifest['crc32c'])}",
            wheels=self.pinned.wheels,
        )

    def draft(self) -> MadeRows:
        return MadeRows(store.join(self.questions_folder, DRAFT), None)

    def made(self) -> MadeRows | None:
        """Return the finished rows, if the store has them."""
        manifest = store.sealed(self.rows_folder, FORMAT)
        if manifest is None:
            return None
        figures: Yield = {**manifest["figures"], "file": store.join(self.rows_folder, TRAIN_FILE)}  # type: ignore[typeddict-item]
        return MadeRows(self.rows_folder, figures)

    def write_rows(self) -> None:
        """Make the rows of the graded samples."""
        grading = self.grade_job()
        answered = zip(
            read_lines(self.questions_file), read_samples(self.samples_folder), read_grades(grading), strict=True
        )
        own_held_out = read_lines(store.join(self.questions_folder, HELD_OUT_FILE))
        counts = rows.write_rows(self.rows_folder, answered, own_held_out, method_of(self.recipe).example_type)
        prompts = self.questions.prompts.count - self.questions.held_out_to_answer
        figures = Yield(
            file=TRAIN_FILE,
            rows_read=self.questions.rows_read,
            rows_dropped=self.questions.dropped,
            dropped_rows=self.questions.dropped_rows,
            held_out=self.questions.held_out,
            prompts=prompts,
            answers=prompts * self.draws.samples,
            kept=counts.kept,
            dropped=dict(counts.dropped.most_common()),
            rows=counts.rows,
        )
        store.seal(self.rows_folder, {"figures": figures}, FORMAT)
        store.remove(grading.folder)


def generations_of(pinned: Pinned) -> list[Generation]:
    """Read the prompts of each source with `generate`, unless the store has them."""
    return [_generation(pinned, number) for number in pinned.recipe.data.generations]


def with_rows_so_far(pinned: Pinned) -> Pinned:
    """Give each generating source its rows or, until they are made, a draft of them."""
    return replace(pinned, made={each.number: each.made() or each.draft() for each in generations_of(pinned)})


def _generation(pinned: Pinned, number: int) -> Generation:
    recipe = pinned.recipe
    answerer = _answerer(pinned, number)
    key = _questions_key(pinned, number, answerer)
    folder = store.join(recipe.store, "generated", key)
    with FileLock(store.cache_dir("locks") / f"prompts-{store.digest(folder)}"):
        questions = read_questions(folder)
        if questions is None:
            questions = _reader(pinned, number, answerer).write(folder)
            if _questions_key(pinned, number, answerer) != key:
                store.remove(folder)
                raise SourceChanged("a file of data.train or data.eval")
    return Generation(number, pinned, answerer, folder, questions)


def _answerer(pinned: Pinned, number: int) -> Pinned | None:
    recipe = pinned.recipe
    if recipe.data.generations[number].url:
        return None
    if number not in pinned.teachers:
        if recipe.model.from_scratch or recipe.train.start_from:
            problem = "under from_scratch or start_from, the weights that train are not those of model.source"
            raise BadInput(f"data.train.{number}.generate: {problem}; name the `model` that is to answer")
        return Pinned(recipe, pinned.model, {})
    settings, teacher = pinned.teachers[number]
    changes = {
        "model": settings.model_copy(update={"dtype": recipe.model.dtype}),
        "data": recipe.data.model_copy(update={"chat_template": None}),
    }
    return Pinned(recipe.model_copy(update=changes), teacher, {})


def _questions_key(pinned: Pinned, number: int, answerer: Pinned | None) -> str:
    recipe = pinned.recipe
    data = recipe.data
    source = data.train[number].model_copy(update={"name": None, "weight": None})
    sources = [locate(f"data.train.{number}", source)]
    sources += [locate(f"data.eval.{place}", each) for place, each in enumerate(data.eval or [])]
    used = {"chat", "chat_template", "chat_options", "max_length", "max_dropped", "holdout"}
    models = [pinned.model.side_digest(), answerer and answerer.model.side_digest(), number in pinned.teachers]
    settings = [data.model_dump(include=used), data.eval is None, data.generations[number].max_new_tokens, recipe.seed]
    identities = [each.identity() for each in sources]
    if reader_of(recipe, pinned.model):
        identities.append([image_digests(sources), data.max_image_tokens])
    return store.digest([REVISION, method_of(recipe).example_type.name, models, settings, identities])


def _reader(pinned: Pinned, number: int, answerer: Pinned | None) -> QuestionReader:
    recipe = pinned.recipe
    data = recipe.data
    chat = ChatFormat(recipe_tokenizer(pinned.model.side_folder(), recipe), data, reader_of(recipe, pinned.model))
    prompter = None
    if answerer:
        answering = _format_of_teacher(answerer) if number in pinned.teachers else chat
        prompter = Prompter(answering, context_limit(read_config(answerer.model.uri("config.json"))))
    return QuestionReader(
        recipe=recipe,
        source=locate(f"data.train.{number}", data.train[number]),
        evaluation=[locate(f"data.eval.{place}", each) for place, each in enumerate(data.eval or [])],
        example_type=method_of(recipe).example_type,
        uses_chat=chat.uses_chat,
        answerer=prompter,
        max_new_tokens=data.generations[number].max_new_tokens,
    )


def _format_of_teacher(teacher: Pinned) -> ChatFormat:
    """A teacher is asked through its own template, unless it or the recipe does without one."""
    data = teacher.recipe.data
    tokenizer = recipe_tokenizer(teacher.model.side_folder(), teacher.recipe)
    own = data.model_copy(update={"chat": data.chat and as_trained(tokenizer).uses_chat})
    return ChatFormat(tokenizer, own, reader_of(teacher.recipe, teacher.model))
