"""What a posterior expects of its inputs, and the batches in which readers deliver them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from bdlrun.core.network.named_inputs import Parts, stored_parts
from bdlrun.data.pictures import Framing
from bdlrun.errors import UsageError
from bdlrun.models.transformers import Tokenizer
from bdlrun.preprocessing.columns import NumberInput, TableEncoding
from bdlrun.settings.schemas import group_from

_VALUES_IN_A_BATCH = 1_000_000
_MOST_ROWS_IN_A_BATCH = 2048


@dataclass(frozen=True)
class Expected:
    """The raw training rows, as `posterior.json` describes them."""

    dataset: str
    shape: tuple[int, ...]
    # The lowest and highest raw value.
    value_range: tuple[float, float] | None
    vocabulary_size: int | None
    # Set where the inputs have names.
    encoding: TableEncoding | None
    as_given: bool = False
    framing: Framing | None = None
    # Of the raw training rows.
    dtype: str = "uint8"
    # Set where there are several inputs.
    parts: Parts = ()
    # Set where those are made from text. It loads the tokenizer when it is first called.
    tokenizer: Callable[[], Tokenizer] | None = None

    @classmethod
    def of(cls, about: Mapping[str, Any]) -> "Expected":
        encoding = None
        if about.get("table"):
            encoding = TableEncoding.from_dict(about["table"])
        elif about.get("feature_names"):
            encoding = TableEncoding(tuple(map(NumberInput, about["feature_names"])))
        limits = about.get("input_range")
        return cls(
            dataset=about["dataset"],
            shape=tuple(about["input_shape"]),
            value_range=(limits[0], limits[1]) if limits else None,
            vocabulary_size=about["vocabulary_size"],
            encoding=encoding,
            as_given=about.get("as_given", False),
            framing=Framing(*about["framing"]) if about.get("framing") else None,
            dtype=about.get("input_dtype", "uint8"),
            parts=stored_parts(about.get("input_parts")),
            tokenizer=cache(partial(_tokenizer, about)) if about.get("tokenizer") else None,
        )

    @property
    def takes_text(self) -> bool:
        return self.dataset == "imdb" or self.tokenizer is not None

    @property
    def are_images(self) -> bool:
        return len(self.shape) == 3 and not self.as_given

    @property
    def batch_rows(self) -> int:
        return int(np.clip(_VALUES_IN_A_BATCH // np.prod(self.shape), 1, _MOST_ROWS_IN_A_BATCH))


def _tokenizer(about: Mapping[str, Any]) -> Tokenizer:
    tokenizer = Tokenizer(group_from("model", about["model"]))
    if tokenizer.digest != about["tokenizer"]:
        raise UsageError(
            f"The tokenizer of {about['model']['name']} is not the one that the run was made with. "
            "Restore it, or make a new run."
        )
    return tokenizer


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    # Columns of a table to copy to the output.
    keep: Sequence[str] = ()
    sheet: str | None = None
    decimal: str = "auto"
    header: str | bool = "auto"
    encoding: str = "auto"
    # The array of an .npz file, or the column of a table that holds the texts.
    name: str | None = None
    data_dir: str | None = None


@dataclass(frozen=True)
class Batch:
    """Raw rows like the dataset's own, and output columns that say where each came from."""

    inputs: np.ndarray
    labels: dict[str, Sequence[Any]] = field(default_factory=dict)
