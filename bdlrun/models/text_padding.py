"""Padding texts so that each has one prediction, and finding how many tokens a model takes.

Models differ in the token that they classify, and in how they number positions. So a hook pads
every batch anew, in a way that was seen not to change this model's outputs.
"""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from bdlrun.errors import UsageError

# Padding is tried on texts of at most this many tokens, where it is cheap and has most effect.
_TOKENS_IN_A_TRIAL = 8
# Each of those texts gets at least this many tokens of padding.
_PADDING_IN_A_TRIAL = 3
# Outputs that differ by less than this fraction of the largest differ only by rounding.
_ROUNDING = 3e-4


@dataclass(frozen=True)
class Padding:
    """A hook that pads a batch in the model's own way, however it was padded before.

    Its name and its fields are part of stored digests.

    Attributes:
        kind: A settled value of `model.padding`.
        token: The id that the model takes for padding.
        max_length: The most tokens that a text may have, if there is a limit.
        argument_names: Those of the model's `forward`, for inputs that come by position.
    """

    kind: str
    token: int
    max_length: int | None
    argument_names: tuple[str, ...]

    @classmethod
    def of(cls, model: Any, kind: str, max_length: int | None = None) -> "Padding":
        names = tuple(inspect.signature(model.forward).parameters)
        # Some configs write -1 for a model that has no such token.
        return cls(kind, max(0, model.config.get_text_config().pad_token_id), max_length, names)

    def __call__(self, _: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
        inputs = self.by_name(arguments, keywords)
        return None if inputs.get("input_ids") is None else ((), self.padded(inputs))

    def by_name(self, arguments: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Names the inputs. Without a mask, the model's own token marks the padding."""
        inputs = dict(zip(self.argument_names, arguments, strict=False)) | dict(keywords)
        if inputs.get("attention_mask") is None and inputs.get("input_ids") is not None:
            first, last = ends_of_texts(inputs["input_ids"] != self.token)
            columns = torch.arange(inputs["input_ids"].shape[1], device=first.device)
            inputs["attention_mask"] = ((first <= columns) & (columns <= last)).long()
        return inputs

    def padded(self, inputs: Mapping[str, Any], width: int | None = None) -> dict[str, Any]:
        """Moves each text to one end of a row of `width` tokens, and fills the rest of the row."""
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        first, last = ends_of_texts(mask != 0)
        width = width or self._width(last - first + 1, ids.shape[1])
        start = last + 1 - width if self.kind.endswith("left") else first
        columns = start + torch.arange(width, device=ids.device)
        is_padding = (columns < first) | (columns > last)
        columns = columns.clamp(0, ids.shape[1] - 1)

        # A text without tokens becomes one of padding, since attention needs something to look at.
        is_empty = (mask == 0).all(1, keepdim=True)
        padded = dict(inputs) | {
            "input_ids": ids.masked_fill(is_empty, self.token),
            "attention_mask": mask.masked_fill(is_empty, 1),
        }
        for name, rows in padded.items():
            if isinstance(rows, Tensor) and rows.shape == ids.shape:
                filler = self.token if name == "input_ids" else 0
                padded[name] = rows.gather(1, columns).masked_fill(is_padding, filler)
        return padded

    def _width(self, lengths: Tensor, given_width: int) -> int:
        fixed_width = self.max_length if self.kind.startswith("fixed") else None
        if torch.compiler.is_compiling():  # a graph's shapes cannot depend on its values
            return fixed_width or min(given_width, self.max_length or given_width)
        longest = int(lengths.max())
        if self.max_length and longest > self.max_length:
            raise UsageError(
                f"A row has {longest} tokens, and the model takes {self.max_length} at most. "
                f"Tokenize the texts with truncation=True, max_length={self.max_length}."
            )
        return fixed_width or longest


def ends_of_texts(is_text: Tensor) -> tuple[Tensor, Tensor]:
    """Gives the columns of each row's first and last token, `[rows, 1]`. An empty row has 0, 0."""
    flags = is_text.int()
    return flags.argmax(1, keepdim=True), flags.cumsum(1).argmax(1, keepdim=True)


def _without_padding(_: nn.Module, arguments: Any, inputs: dict[str, Any]) -> Any:
    """A hook that only cuts off the columns after a batch's longest text, which would take time.

    Its name is part of stored digests.
    """
    if (mask := inputs.get("attention_mask")) is None or torch.compiler.is_compiling():
        return None
    length = mask.shape[1] - int(mask.any(0).flip(0).int().argmax())
    cut = {name: rows[:, :length] for name, rows in inputs.items() if rows.shape == mask.shape}
    return arguments, inputs | cut


def pad_for(model: nn.Module, kind: str, max_length: int | None) -> None:
    """Makes the model pad its inputs as a settled `model.padding` says."""
    hook = _without_padding if kind == "given" else Padding.of(model, kind, max_length)
    model.register_forward_pre_hook(hook, with_kwargs=True)


def texts_in(inputs: Mapping[str, Tensor]) -> list[Tensor]:
    """Gives the token ids of each row, without its padding."""
    first, last = ends_of_texts(inputs["attention_mask"] != 0)
    rows = zip(inputs["input_ids"], first.flatten().tolist(), last.flatten().tolist(), strict=True)
    return [ids[start : end + 1] for ids, start, end in rows]


def batch_of(texts: Sequence[Tensor]) -> dict[str, Tensor]:
    """The inverse of `texts_in`."""
    return {
        "input_ids": pad_sequence(list(texts), batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(ids) for ids in texts], batch_first=True),
    }


def shortened(text: Tensor, length: int) -> Tensor:
    """Cuts a text but keeps its last token, since some models look for the one that closes it."""
    return torch.cat([text[:-1][: length - 1], text[-1:]])


@torch.no_grad()
def position_limit(model: Any, text: Tensor) -> int | None:
    """Gives the most tokens that the model has positions for, or None if it names no limit.

    Some models, such as RoBERTa, do not number the positions from 0. To find the first position,
    the model is given one token twice: only a table of positions is asked for successive rows.
    """
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if positions is None or positions < 1:
        return None
    looked_up: list[list[int]] = []

    def record(_: nn.Module, arguments: tuple[Tensor]) -> None:
        looked_up.append(arguments[0].flatten()[:2].tolist())

    # The model need not get far with such a text, since the embeddings come first.
    with ExitStack() as hooks, suppress(Exception):
        for layer in model.modules():
            if type(layer) is nn.Embedding and layer.num_embeddings == positions:
                hooks.enter_context(layer.register_forward_pre_hook(record))
        model(**batch_of([text[[-1, -1]]]))
    offsets = [first for first, *second in looked_up if second == [first + 1]]
    return positions - max(offsets, default=0)


@torch.no_grad()
def ignores_padding(
    model: nn.Module, side: str, texts: Sequence[Tensor], limit: int | None
) -> bool:
    """Tells whether texts that are padded on this side get the outputs that they get alone."""
    width = _TOKENS_IN_A_TRIAL + _PADDING_IN_A_TRIAL
    width = min(width, limit or width)
    texts = [shortened(ids, max(1, width - _PADDING_IN_A_TRIAL)) for ids in texts]
    with suppress(Exception):  # some models run only on longer rows
        alone = torch.cat([model(**batch_of([ids])).logits for ids in texts])
        padded = model(**Padding.of(model, side).padded(batch_of(texts), width)).logits
        return bool((padded - alone).abs().max() <= _ROUNDING * alone.abs().max())
    return False
