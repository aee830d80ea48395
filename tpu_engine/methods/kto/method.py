"""KTO's record, with the weights that balance good and bad answers."""

from tpu_engine.data.audit.records import SideAudit
from tpu_engine.methods.kto.examples import JUDGED
from tpu_engine.methods.kto.settings import Kto
from tpu_engine.methods.method import START_MODEL, Method, Score
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.defaults import Choice, UsualRate, with_choices

# These bound the good answers' total weight over the bad ones'. TRL advises 1 to 4/3, and we leave some room.
BALANCED = (0.9, 1.5)
WEIGHT_KEYS = ("desirable_weight", "undesirable_weight")


def _objective(recipe: Recipe) -> object:
    from tpu_engine.methods.kto.objective import KtoObjective

    return KtoObjective(recipe.kto)


def _scores(recipe: Recipe) -> list[Score]:
    rewards = [Score("desirable_reward"), Score("undesirable_reward", lower_is_better=True)]
    return [
        Score("loss", lower_is_better=True),
        Score("accuracy"),
        Score("margin"),
        *rewards,
        Score("kl", lower_is_better=True),
    ]


def _scale_keys(recipe: Recipe, score: str) -> list[str]:
    goes_by_data = recipe.kto.desirable_weight is None and recipe.kto.undesirable_weight is None
    own = {"accuracy": [], "kl": [], "loss": ["kto", "data.train"] if goes_by_data else ["kto"]}
    return START_MODEL + own.get(score, ["kto.beta"])


def _suited_weights(settings: Kto, good: int, bad: int) -> tuple[float, float] | None:
    """Return the weights at which the good and the bad answers weigh the same, or None if `settings` will do."""
    least, most = BALANCED
    good_weight, bad_weight = settings.weights
    if not (good and bad) or least <= good * good_weight / (bad * bad_weight) <= most:
        return None
    return round(max(bad / good, 1.0), 2), round(max(good / bad, 1.0), 2)


def _balancing_choices(recipe: Recipe, audit: SideAudit) -> list[Choice]:
    """Choose each weight that is left to `auto`. If both are, they balance the labels."""
    good = audit["desirable"]
    bad = audit["examples"] - good
    open_keys = [key for key in WEIGHT_KEYS if getattr(recipe.kto, key) is None]
    suited = _suited_weights(recipe.kto, good, bad) if len(open_keys) == len(WEIGHT_KEYS) else None
    weights = dict(zip(WEIGHT_KEYS, suited or recipe.kto.weights, strict=True))
    return [
        Choice(f"kto.{key}", weights[key], f"There are {good:,} good and {bad:,} bad answers.") for key in open_keys
    ]


def _imbalance(recipe: Recipe, audit: SideAudit) -> list[str]:
    good = audit["desirable"]
    bad = audit["examples"] - good
    if not (good and bad):
        return [
            f"All {audit['examples']:,} answers are labelled {'true' if good else 'false'}, and KTO needs both kinds."
        ]
    weights = _suited_weights(with_choices(recipe, _balancing_choices(recipe, audit)).kto, good, bad)
    if weights is None:
        return []
    suited = f"kto.desirable_weight: {weights[0]:g} and kto.undesirable_weight: {weights[1]:g}"
    return [f"The {good:,} good and {bad:,} bad answers are unbalanced at these weights; {suited} would suit."]


METHOD = Method(
    example_type=JUDGED,
    section="kto",
    objective=_objective,
    scores=_scores,
    scale_keys=_scale_keys,
    stand_in_score="accuracy",
    learning_rate=UsualRate(1e-6),
    data_choices=_balancing_choices,
    data_warnings=_imbalance,
    suggested_because="Each row says whether its answer is good.",
)
