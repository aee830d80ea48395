"""In a recipe's YAML, text stays text, no key is given twice, and no small file expands into a huge one."""

import re
from typing import Any, NamedTuple

import yaml

from tpu_engine.errors import BadInput
from tpu_engine.recipe.decoding import decode

MAX_BYTES = 2**18
MAX_NESTING = 32
MAX_VALUES = 20_000

# Only these unquoted values are not text, since they lose nothing by it.
_PLAIN_TAGS = {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "0|-?[1-9][0-9]{0,17}",
    "float": r"-?(0|[1-9][0-9]{0,5})\.(0|(?!0000)[0-9]{0,7}[1-9])",
    "merge": "<<",
}
# PyYAML raises these for `!!int x`, `"\UFFFFFFFF"` and their kin.
_CONSTRUCTOR_ERRORS = (ValueError, LookupError, AttributeError, TypeError, OverflowError)


def parse_yaml(text: bytes | str, origin: str) -> Any:
    if len(text) > MAX_BYTES:
        raise BadInput(f"{origin} is larger than the limit of {MAX_BYTES // 1024} KiB for a recipe")
    try:
        return yaml.load(decode(text, origin) if isinstance(text, bytes) else text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        raise BadInput(f"{origin}, {_explain(error)}") from None
    except (yaml.YAMLError, *_CONSTRUCTOR_ERRORS) as error:
        raise BadInput(f"{origin} is not valid YAML: {error}") from None


def _explain(error: yaml.MarkedYAMLError) -> str:
    mark: Any = error.problem_mark
    message = f"line {mark.line + 1}: not valid YAML: {error.problem}"
    if error.context_mark:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    line = mark.buffer.splitlines()[mark.line]
    if "\t" in line:
        message += "; indent with spaces"
    elif ": {" in line:
        message += "; quote text that holds braces"
    return message


class _Extent(NamedTuple):
    """This is the size of a node once its aliases are expanded."""

    values: int
    height: int


class _StrictLoader(yaml.SafeLoader):
    """This loader reads a value as text unless nothing is lost by reading it otherwise.

    So `007`, `1.10` and `no` reach the schema as written, and it makes numbers and flags where it expects them.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.depth = 0
        self.values = 0
        self.extents: dict[yaml.Node, _Extent] = {}

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        is_unquoted = kind is yaml.ScalarNode and implicit[0]
        if not is_unquoted:
            return super().resolve(kind, value, implicit)
        tag = next((tag for tag, pattern in _PLAIN_TAGS.items() if re.fullmatch(pattern, value)), "str")
        return f"tag:yaml.org,2002:{tag}"

    def construct_scalar(self, node: Any) -> Any:
        """Join the two escapes in which JSON writes an emoji, which PyYAML leaves apart."""
        text = str(super().construct_scalar(node))
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Measure the document as it will be once aliases are expanded, without expanding them."""
        event = self.peek_event()
        values_before = self.values
        _require(self.depth < MAX_NESTING, f"it is nested past the limit of {MAX_NESTING} levels", event)
        self.depth += 1
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(event, yaml.AliasEvent):
            _require(node in self.extents, "an alias refers to what holds it", event)
            extent = self.extents[node]
            self.values += extent.values
            _require(self.depth + extent.height <= MAX_NESTING, f"aliases nest past the limit of {MAX_NESTING}", event)
        else:
            self.values += 1
            height = 1 + max((self.extents[child].height for child in _children(node)), default=0)
            self.extents[node] = _Extent(self.values - values_before, height)
        too_many = f"with aliases expanded it passes the limit of {MAX_VALUES:,} values"
        _require(self.values <= MAX_VALUES, too_many, event)
        return node


def _children(node: Any) -> list[yaml.Node]:
    if isinstance(node, yaml.SequenceNode):
        return node.value
    if not isinstance(node, yaml.MappingNode):
        return []
    seen = set()
    for key, _ in node.value:
        _require(isinstance(key, yaml.ScalarNode), "a key must be text", key)
        _require(key.value not in seen, f"the key '{key.value}' is given twice", key)
        seen.add(key.value)
    return [value for _, value in node.value]


def _require(holds: bool, problem: str, where: Any) -> None:
    if not holds:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)
