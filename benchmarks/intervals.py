"""How much of a rate is lost, with an interval of 95% confidence from Student's t."""

import math
import statistics
from collections.abc import Sequence

import numpy as np
from scipy import stats


def loss_in_pairs(rates: Sequence[float], plain_rates: Sequence[float]) -> str:
    """Each rate has a plain twin, which was measured just before it or after it.

    This is a mean. A median would hide a cost that comes seldom, as a rerun's does.
    """
    loss = 1 - statistics.geometric_mean(rates) / statistics.geometric_mean(plain_rates)
    test = stats.ttest_rel(np.log(rates), np.log(plain_rates))
    most, least = (1 - math.exp(bound) for bound in test.confidence_interval())
    return f"{loss:.2%} ({least:.2%} to {most:.2%})"
