"""Editors check a recipe against this JSON Schema."""

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from tpu_engine.recipe.schema import Recipe
from tpu_engine.recipe.section import Section


class _WithShortForms(GenerateJsonSchema):
    """A key whose value is converted first also takes text, as in `7h`, `auto` or a bare path, and a list one item."""

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        full = super().function_before_schema(schema)
        if schema["function"]["function"].__name__ == Section._known_keys.__name__:  # It converts nothing.
            return full
        lists = [option for option in [full, *full.get("anyOf", [])] if option.get("type") == "array"]
        return {"anyOf": [full, {"type": "string"}, *(option["items"] for option in lists if "items" in option)]}

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        section = super().model_schema(schema)
        if "anyOf" in section:  # The ban on other keys belongs beside the keys.
            section["anyOf"][0]["additionalProperties"] = section.pop("additionalProperties")
        return section


def json_schema() -> JsonSchemaValue:
    return {"$schema": _WithShortForms.schema_dialect, **Recipe.model_json_schema(schema_generator=_WithShortForms)}
