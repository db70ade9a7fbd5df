"""Blocked Metropolis-within-Gibbs.

`sampler.py` is the method, and `sweep.py` states its sweep in plain torch. The two other engines
make the same decisions faster for an MLP, and `choice.py` picks among the three.
"""
