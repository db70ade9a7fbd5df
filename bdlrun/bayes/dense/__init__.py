"""Compiled CPU code for plain MLPs. The torch code beside this folder is its oracle."""
