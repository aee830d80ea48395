"""An export names and groups its tensors as its source does, so that it loads wherever the source loads."""

from dataclasses import dataclass, field

from tpu_engine.models.families import Config, family
from tpu_engine.storage import store
from tpu_engine.weights.files.read import StoredTensor, read_header

CARRIED_FILE = "carried.safetensors"
"""A converted model has this file if its source has tensors that do not train."""


@dataclass(frozen=True)
class SourceFormat:
    """A source's format says how its files name and fuse the tensors, and which other tensors they have.

    Those others are carried: podtune does not load them, as with an unused tower, and an export copies them unchanged.
    """

    has_loaded_names: bool = False
    has_fused_experts: bool = False
    carried: dict[str, StoredTensor] = field(default_factory=dict)  # They keep their names in the source.

    @classmethod
    def usual(cls, config: Config) -> "SourceFormat":
        """Return the format in which transformers saves a new model."""
        return cls(has_fused_experts=family(config).is_always_fused)

    @classmethod
    def of_converted(cls, converted: str) -> "SourceFormat":
        """Read the format that was recorded when a model was converted."""
        manifest = store.read_json(store.join(converted, store.MANIFEST))
        carried = read_header(store.join(converted, CARRIED_FILE)) if CARRIED_FILE in manifest["files"] else {}
        return cls(**manifest.get("layout", {}), carried=carried)

    def for_manifest(self) -> dict[str, bool]:
        return {"has_loaded_names": self.has_loaded_names, "has_fused_experts": self.has_fused_experts}
