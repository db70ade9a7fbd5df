"""The ways to a log-likelihood's gradient: autograd, and the kernels that stand in for it."""
