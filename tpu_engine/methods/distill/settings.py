"""The recipe's `distill` section."""

from pydantic import Field, PositiveFloat

from tpu_engine.recipe.agent import AgentKeys
from tpu_engine.recipe.section import Quantization, Source


class Distill(AgentKeys):
    """[Distillation](alignment.md#distillation) from a teacher."""

    teacher: Source | None = None
    """Required: a Hub id, a folder or a run, with the tokenizer of `model.source`. It stays on the devices."""
    teacher_revision: str | None = None
    """The teacher's Hub branch, tag or commit."""
    quantize: Quantization | None = None
    """Holds the teacher's layers [as integers](models.md#quantized-training), in evaluation too."""
    beta: float = Field(default=0.5, ge=0, le=1)
    """As in TRL: 0 is KL(teacher ‖ student), 1 the reverse, and between them the generalised Jensen-Shannon
    divergence."""
    temperature: PositiveFloat = 1.0
    """Divides both models' logits, and is that of the student's samples."""
    on_policy: bool = False
    """`true` trains on answers that the student samples for the rows' prompts, and `false` on the rows' own."""
