# @package _global_
defaults:
  - imdb_map
