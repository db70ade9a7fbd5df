"""IMDB film reviews (Maas et al. 2011), encoded as for the published reference."""

import json
import string
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from bdlrun.data.builtin import pickles
from bdlrun.data.dataset import Dataset, RawDataset, Split
from bdlrun.data.downloads import RemoteFile
from bdlrun.data.provenance import identify
from bdlrun.data.reading import class_indices, decoding, expect, read_arrays
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.settings import DatasetSettings

_BUCKET = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
REVIEWS_FILE = RemoteFile("imdb/imdb.npz", (_BUCKET + "imdb.npz",))
WORDS_FILE = RemoteFile("imdb/imdb_word_index.json", (_BUCKET + "imdb_word_index.json",))

# The published reference knows so many token ids. Rarer words are unknown.
VOCABULARY_SIZE = 20_000
# It reads so many tokens from the end of each review.
REVIEW_LENGTH = 100
# The code behind the reference trains on this many rows, from the start of the file. Only a larger
# `dataset.train_size`, such as the command's default, reads further.
TRAIN_ROWS = 20_000

# The file has so many training rows, and as many test rows.
FILE_ROWS = 25_000
# Keras reserves the first three ids. A word's id is its rank by frequency, plus this offset.
_PADDING = 0
_START = 1
_UNKNOWN = 2
_RANK_OFFSET = 3
# Keras shuffles the rows with this seed.
_KERAS_SEED = 113
# Words end at white space, and at any punctuation but an apostrophe.
_SEPARATORS = str.maketrans(dict.fromkeys(string.punctuation.replace("'", "") + "\t\r\n", " "))


def fetch(data_dir: Path) -> list[Path]:
    return [REVIEWS_FILE.path(data_dir), WORDS_FILE.path(data_dir)]


def shuffles() -> tuple[np.ndarray, np.ndarray]:
    """The orders in which Keras hands out the training and the test rows."""
    random = np.random.RandomState(_KERAS_SEED)
    return random.permutation(FILE_ROWS), random.permutation(FILE_ROWS)


def read(settings: DatasetSettings, data_dir: Path) -> RawDataset:
    path = REVIEWS_FILE.path(data_dir)
    with decoding(path):
        train, test = _read_split(path, "train"), _read_split(path, "test")
    rows = max(TRAIN_ROWS, settings.train_size or 0)
    return RawDataset(
        Dataset(
            name="imdb",
            task="classification",
            train=train.take(shuffles()[0][:rows]),
            test=test,
            preprocessor=Preprocessor(
                class_names=("negative", "positive"), vocabulary_size=VOCABULARY_SIZE
            ),
            files=(identify(REVIEWS_FILE.name, path),),
        )
    )


def encode_reviews(texts: Iterable[str], data_dir: Path) -> np.ndarray:
    """Raw reviews as `[rows, 100]` token ids, like the dataset's own inputs."""
    path = WORDS_FILE.path(data_dir)
    with decoding(path):
        ranks = json.loads(path.read_bytes())
        are_ranks = isinstance(ranks, dict) and all(type(rank) is int for rank in ranks.values())
        expect(are_ranks, "it does not give a rank for each word")
    reviews = [texts] if isinstance(texts, str) else texts
    words = (review.lower().translate(_SEPARATORS).split(" ") for review in reviews)
    return _encode([[ranks.get(word, VOCABULARY_SIZE) for word in row if word] for row in words])


def has_known_words(ids: np.ndarray) -> np.ndarray:
    """Whether each encoded review has a word of the vocabulary."""
    return np.asarray((ids > _UNKNOWN).any(axis=1))


def _read_split(path: Path, part: str) -> Split:
    labels = read_arrays(path, [f"y_{part}"])[f"y_{part}"]
    with zipfile.ZipFile(path) as archive, archive.open(f"x_{part}.npy") as stream:
        reviews = pickles.load_object_npy(stream)
    expect(len(reviews) == FILE_ROWS, f"x_{part} has {len(reviews)} reviews, not {FILE_ROWS}")
    return Split(_encode(reviews), class_indices(labels, len(reviews), classes=2))


def _encode(reviews: Sequence[list[int]]) -> np.ndarray:
    """Turns the word ranks of the end of each review into ids, with padding in front."""
    # The reserved ids are written less the offset, which is then added to all at once.
    ids = np.full((len(reviews), REVIEW_LENGTH), _PADDING - _RANK_OFFSET, np.int32)
    for row, ranks in zip(ids, reviews, strict=True):
        tail = [_START - _RANK_OFFSET, *ranks[-REVIEW_LENGTH:]][-REVIEW_LENGTH:]
        row[-len(tail) :] = tail
    ids += _RANK_OFFSET
    expect((ids >= 0).all(), "it has negative word ranks")
    ids[ids >= VOCABULARY_SIZE] = _UNKNOWN
    return ids
