"""Answers pickled calls until stdin ends, so that PyTorch is imported once."""

import gc
import importlib
import os
import pickle
import sys
import traceback

gc.set_threshold(100_000)  # Searching PyTorch's objects again and again takes longer than most calls.
answers = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
while sys.stdin.buffer.peek(1):
    name, arguments = pickle.load(sys.stdin.buffer)
    module, _, function = name.rpartition(".")
    try:
        answer = None, getattr(importlib.import_module(f"tests.reference.{module}"), function)(**arguments)
    except Exception:
        answer = traceback.format_exc(), None
    answers.write(pickle.dumps(answer))
    answers.flush()
