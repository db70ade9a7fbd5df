"""Old names, until empirical Bayes uses the new ones."""

from bdlrun.methods.training.adam import Adam
from bdlrun.methods.training.map_fit import best_learning_rate  # noqa: F401

with_rate = Adam.with_rate
