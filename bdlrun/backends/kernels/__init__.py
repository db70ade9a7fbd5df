"""All numba and Triton code. It takes arrays, gives arrays, and changes nothing but speed."""
