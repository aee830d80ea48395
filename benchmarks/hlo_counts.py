"""What one device does in a compiled program, with its loops: the FLOPs of its products, and its collectives' bytes.

It reads the text of a program that was compiled for simulated CPU devices. Of a GPU's program, it can count
the collectives alone.
"""

import math
import re
from typing import NamedTuple

COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(?P<name>\S+) = (?P<shape>\(.*?\)|\S+) (?P<opcode>[a-z-]+)\((?P<rest>.*)")
ARRAY = re.compile(r"([a-z]+)(\d*)\[([\d,]*)\]")


class Counts(NamedTuple):
    flops: int = 0
    collective_bytes: int = 0  # Of the collectives' results.
    sorted_values: int = 0

    def plus(self, other: "Counts", times: int = 1) -> "Counts":
        return Counts(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    rest: str  # Its operands and attributes.


def count(text: str, open_trips: int = 1) -> Counts:
    """A loop whose length depends on the data runs `open_trips` times. Of branches, the costliest counts."""
    computations = _computations(text)

    def of_computation(name: str) -> Counts:
        shapes = {each.name: each.shape for each in computations[name]}
        total = Counts()
        for each in computations[name]:
            total = total.plus(_own_counts(each, shapes))
            called = re.findall(r"%([\w.-]+)", each.rest.partition(")")[2])
            if each.opcode == "while":
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', each.rest)
                body = re.findall(r"body=%([\w.-]+)", each.rest)[0]
                total = total.plus(of_computation(body), int(known[1]) if known else open_trips)
            elif each.opcode in ("conditional", "call", "fusion"):
                branches = [of_computation(branch) for branch in called if branch in computations]
                total = total.plus(Counts(*map(max, zip(*branches, strict=True))))
        return total

    return of_computation(re.findall(r"^ENTRY %(\S+)", text, re.MULTILINE)[0])


def a_trip(text: str) -> Counts:
    """What one more trip of the open loops costs: for the sampler, a token."""
    return count(text, open_trips=1).plus(count(text, open_trips=0), -1)


def _computations(text: str) -> dict[str, list[Instruction]]:
    found: dict[str, list[Instruction]] = {}
    current: list[Instruction] = []
    for line in text.splitlines():
        if header := re.match(r"(?:ENTRY )?%(\S+) \(", line):
            current = found.setdefault(header[1], [])
        elif parts := INSTRUCTION.match(line):
            current.append(Instruction(**parts.groupdict()))
    return found


def _own_counts(instruction: Instruction, shapes: dict[str, str]) -> Counts:
    if instruction.opcode == "dot":
        left = _dimensions(shapes[re.findall(r"%([\w.-]+)", instruction.rest)[0]])
        contracted = re.findall(r"lhs_contracting_dims=\{([\d,]*)\}", instruction.rest)
        depth = math.prod(left[axis] for axis in _numbers("".join(contracted)))
        return Counts(flops=2 * depth * math.prod(_dimensions(instruction.shape)))
    if instruction.opcode.removesuffix("-done") in COLLECTIVES:  # On a GPU each has a start, and then its result.
        arrays = ARRAY.findall(instruction.shape)
        return Counts(
            collective_bytes=sum(int(bits or 8) * math.prod(_numbers(sizes)) // 8 for _, bits, sizes in arrays)
        )
    if instruction.opcode == "sort":
        return Counts(sorted_values=math.prod(_dimensions(instruction.shape)))
    return Counts()


def _dimensions(shape: str) -> list[int]:
    return _numbers(ARRAY.findall(shape)[0][2])


def _numbers(listed: str) -> list[int]:
    return [int(number) for number in listed.split(",") if number]
