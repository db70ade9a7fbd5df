"""Compiled CPU code for small networks. The torch code beside this folder is its oracle."""
