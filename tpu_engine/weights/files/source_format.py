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

    Those others are carried: an export copies them unchanged, unless they are those of a tower that the run has used.
    """

    has_loaded_names: bool = False
    has_fused_experts: bool = False
    carried: dict[str, StoredTensor] = field(default_factory=dict)  # They keep their names in the source.
    transposed_experts: list[str] = field(default_factory=list)  # These fused tensors have each expert as [in, out].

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

    def for_manifest(self) -> dict[str, object]:
        layout = {"has_loaded_names": self.has_loaded_names, "has_fused_experts": self.has_fused_experts}
        return {**layout, "transposed_experts": self.transposed_experts} if self.transposed_experts else {**layout}
