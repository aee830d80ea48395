"""On the leased devices, kernels are checked, programs are fitted before the first step, and steps are timed.

`faults` and `timings` load no JAX.
"""
