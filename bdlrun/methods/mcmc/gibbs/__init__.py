"""Blocked Metropolis-within-Gibbs: the sampler, its blocks and tuning, and its engines."""
