"""Vector arithmetic for the numba kernels. Nothing here knows of networks or of Bayes."""
