"""The documented address of `builtin.imdb.encode_reviews`."""

from bdlrun.data.builtin.imdb import encode_reviews

__all__ = ["encode_reviews"]
