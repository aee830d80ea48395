"""The engine is podtune's recipe and all its machine learning, as a plain library."""

import os

# Orbax and JAX's cache reach a bucket through `etils.epath`, which would take TensorFlow's client where that is
# installed, and otherwise gcsfs's experimental one. They get the plain client that the store has. gcsfs reads its
# variable when it is imported, so these are set before anything else.
os.environ.setdefault("EPATH_USE_TF", "false")
os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
