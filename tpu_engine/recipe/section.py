"""Every part of the recipe has strict keys, and shares these field types that need more than pydantic's."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from tpu_engine import paths
from tpu_engine.recipe.hints.unknown_keys import UnknownKey


class Section(BaseModel):
    """A section is a part of the recipe. Its docstring, and the one under each key, are the text of docs/recipe.md."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise UnknownKey(str(key), list(cls.model_fields))
        return values


def anchored(path: str, info: ValidationInfo) -> str:
    """Return the path as seen from the recipe's own folder."""
    if "\0" in path:
        raise ValueError("a path cannot hold a null character")
    if not paths.is_local(path):
        if paths.is_local(path.rstrip("/")):
            raise ValueError("the URI names no bucket")
        return path.rstrip("/")
    folder = (info.context or {}).get("folder") or os.getcwd()
    path = os.path.expanduser(path)
    if os.path.isabs(path) or paths.is_local(folder):
        return os.path.normpath(os.path.join(folder, path))
    return paths.join(folder, os.path.normpath(path))


def path_or_hub_id(source: str, info: ValidationInfo) -> str:
    path = anchored(source, info)
    could_be_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source)
    return source if could_be_id and not paths.exists(path) else path


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    part = r"(\d+(?:\.\d+)?)\s*([dhms]|$)\s*"
    text = value.strip().lower()
    if not re.fullmatch(f"(?:{part})+", text):
        raise ValueError("write a duration such as 90s, 45m, 7h or 1h30m")
    unit = {"d": 86400, "h": 3600, "m": 60, "s": 1, "": 1}
    return sum(float(amount) * unit[letter] for amount, letter in re.findall(part, text))


Location = Annotated[str, Field(min_length=1), AfterValidator(anchored)]
"""A location is a path or a URI. After validation it is absolute."""

Source = Annotated[str, Field(min_length=1), AfterValidator(path_or_hub_id)]
"""A source is a `Location`, or a Hub id: a bare `name` or `owner/name` that is not on disk, and is left as written."""

Auto = BeforeValidator(lambda value: None if value == "auto" else value)
"""`auto` is held as None."""

Listed = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
"""One string will do for a list of one."""

Duration = Annotated[float, Field(gt=0), BeforeValidator(_seconds)]
"""A duration is held in seconds, and written as a number or as `1h30m`."""

Quantization = Literal["int8", "int4"]
