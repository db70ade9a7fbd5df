"""An old name, until Gibbs and empirical Bayes use the new one."""

from bdlrun.methods.training.adam import Adam  # noqa: F401
