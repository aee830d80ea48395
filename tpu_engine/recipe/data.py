"""The recipe's `data` section."""

from pydantic import Field

from tpu_engine.recipe.section import Section, Source


class DataSource(Section):
    source: Source
    config: str | None = None
    split: str | None = None
    revision: str | None = None


class Data(Section):
    train: list[DataSource] = []
    eval: list[DataSource] | None = None
    max_length: int = Field(2048, ge=2)
    packing: bool = True
    chat: bool = True
