"""`model.quantize` holds a matrix as integers, with a scale in bfloat16 for each group of them."""

from typing import NamedTuple

SCALE_BYTES = 2


class IntegerFormat(NamedTuple):
    bits: int
    group: int  # This many rows of a column share a scale.


INTEGER_FORMATS = {"int8": IntegerFormat(bits=8, group=128), "int4": IntegerFormat(bits=4, group=32)}
