"""Lets MXNet 1.9.1 import under NumPy 2, which lacks names that it copies. Only MXNet's test environment loads this."""

import numpy as np

CONSTANTS = {"PZERO": 0.0, "NZERO": -0.0, "Inf": np.inf, "PINF": np.inf, "NINF": -np.inf, "NAN": np.nan, "NaN": np.nan}
# MXNet only offers these to its own users, and no test calls them.
FUNCTIONS = ["alltrue", "mirr", "msort", "npv", "pmt", "ppmt", "product", "pv", "rate", "round_", "sometrue"]


def removed(*arguments, **options):
    raise NotImplementedError("NumPy 2 has removed this function")


if not np.__version__.startswith("1."):
    vars(np).update(CONSTANTS | dict.fromkeys(FUNCTIONS, removed))
