"""Pairs texts with a Hugging Face model: their tokens, their padding, and the order of classes.

What is found here is kept in the model's settings, from which a stored posterior builds it again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bdlrun.core.network.named_inputs import Parts
from bdlrun.core.network.weights import inferred
from bdlrun.core.randomness import seeded_globally
from bdlrun.core.remarks import Remark
from bdlrun.core.user_code import blamed_on
from bdlrun.core.wording import listed
from bdlrun.data import Dataset, Split
from bdlrun.errors import UsageError
from bdlrun.experiment.given_model import Load, ModelAndData, as_built_in, pair
from bdlrun.experiment.targets import likelihood_for
from bdlrun.models import text_padding
from bdlrun.models.transformers import (
    Tokenizer,
    head_labels,
    head_name,
    layers_of,
    pretrained,
    random_layers,
    reorder_head,
)
from bdlrun.preprocessing.columns import label_key
from bdlrun.settings import DatasetSettings, ProblemSettings, TransformersSettings

# This many training rows are looked at, so that some of them have padding.
_EXAMPLE_ROWS = 256
# The model is tried on this many of their texts.
_TRIAL_TEXTS = 4
# The token ids are the input of this name, or else the first by position.
_NAMES_OF_IDS = ("input_ids", 0)


def is_about_text(config: ProblemSettings) -> bool:
    """Whether the inputs are texts or their tokens. Refuses a model and data that disagree."""
    has_text = getattr(config.dataset, "text", None) is not None
    is_transformer = isinstance(config.model, TransformersSettings)
    if has_text and not is_transformer:
        raise UsageError("dataset.text needs a tokenizer. Add model=transformers model.name=NAME.")
    if is_transformer and not has_text and config.dataset.kind != "custom":
        raise UsageError(
            "model=transformers takes text. Use dataset=table with dataset.text=COLUMN, or "
            "dataset=custom for rows that you have tokenized."
        )
    return is_transformer


def pair_with_text(config: ProblemSettings, load: Load) -> ModelAndData:
    """Settles the model's `auto` by trying it on a few texts, and then pairs it with the rows."""
    assert isinstance(config.model, TransformersSettings)
    data_settings = as_built_in(config.dataset)
    dataset = load(data_settings)
    tokenizer = None if config.dataset.kind == "custom" else Tokenizer(config.model)
    with seeded_globally(0):
        settings, findings = _Trial(config, dataset, tokenizer).settle()
    if findings.mismatch and config.prior.mean == "weights":
        raise UsageError(
            f"prior.mean=weights centres the prior on the last layer. {findings.mismatch}"
        )

    def load_once(wanted: DatasetSettings) -> Dataset:
        return dataset if wanted == data_settings else load(wanted)

    # A trained last layer predicts quantities on its own scale, which `pair` then finds.
    has_own_scale = settings.head != "new" and not dataset.class_names
    config = replace(
        config, model=settings, dataset=config.dataset if has_own_scale else data_settings
    )
    if tokenizer:
        tokenizer.length = min(tokenizer.length, settings.max_length or tokenizer.length)
        paired = _pair_by_tokenizer(config, load_once, tokenizer)
    else:
        paired = pair(config, load_once, None)

    module: Any = paired.model.module
    sampled = layers_of(inferred(module))
    if findings.mismatch and not _has_part_of(sampled, module.fresh_layer):
        raise UsageError(f"model.infer leaves the last layer as it is. {findings.mismatch}")
    notes = [*paired.notes, *findings.notes]
    layers = dict.fromkeys([*findings.random_layers, *module.new_layers])
    if frozen := [layer for layer in layers if not _has_part_of(sampled, layer)]:
        text = (
            f"These layers come without weights, and keep random ones: {listed(frozen)}. "
            "model.infer can name them."
        )
        notes.append(Remark("random_layers", text))
    rows_for_probe = None if settings.padding == "given" else _of_one_length(module, paired.dataset)
    return replace(paired, notes=notes, rows_for_probe=rows_for_probe)


def _has_part_of(layers: Sequence[str], whole: str) -> bool:
    return any(f"{layer}.".startswith(f"{whole}.") for layer in layers)


def _pair_by_tokenizer(config: ProblemSettings, load: Load, tokenizer: Tokenizer) -> ModelAndData:
    paired = pair(config, lambda settings: _tokenized(load(settings), tokenizer), None)
    notes = list(paired.notes)
    if cut := int(tokenizer.fill_their_length(paired.dataset.train.inputs[:]).sum()):
        text = f"{cut:,} of the training texts reach {tokenizer.length} tokens, and are cut there."
        notes.append(Remark("cut_texts", text))
    # A run's data is known by its texts, and not by their tokens.
    return replace(paired, fingerprint=load(paired.dataset_settings).fingerprint, notes=notes)


def _tokenized(texts: Dataset, tokenizer: Tokenizer) -> Dataset:
    def tokenized(split: Split) -> Split:
        return replace(split, inputs=tokenizer(split.inputs[:]))

    dataset = texts.with_splits(tokenized).with_preprocessor(
        input_parts=tokenizer.parts, tokenizer_digest=tokenizer.digest, tokenizer=lambda: tokenizer
    )
    # The inputs have a shape only now that they are tokens.
    fitted = dataset.preprocessor.fit(dataset.train.inputs, None, standardize=False)
    return replace(dataset, preprocessor=fitted)


def _blocks(rows: np.ndarray, parts: Parts) -> list[np.ndarray]:
    """Divides packed rows into a matrix for each input."""
    return np.split(rows, np.cumsum([math.prod(part.shape) for part in parts])[:-1], axis=1)


def _named_inputs(model: Any, rows: np.ndarray, parts: Parts) -> dict[str, Tensor]:
    inputs: Any = {
        part.name: torch.tensor(block).long()
        for part, block in zip(parts, _blocks(rows, parts), strict=True)
    }
    by_position = [inputs.pop(part.name) for part in parts if isinstance(part.name, int)]
    return text_padding.Padding.of(model, "right").by_name(by_position, inputs)


def _of_one_length(model: Any, dataset: Dataset) -> np.ndarray:
    """Gives the longer half of some training texts, cut to one length, as packed rows.

    A probe mixes rows column by column. Texts of several lengths would give it rows with none or
    two of the tokens that close a text, and models such as BART refuse those.
    """
    rows, parts = dataset.training_rows().example(_EXAMPLE_ROWS), dataset.preprocessor.input_parts
    mask = _named_inputs(model, rows, parts)["attention_mask"]
    first, last = (ends.numpy() for ends in text_padding.ends_of_texts(mask != 0))
    lengths = (last - first + 1)[:, 0]
    length, width = int(np.median(lengths)), mask.shape[1]
    columns = np.hstack([first + np.arange(length - 1), last]).clip(max=width - 1)
    blocks = []
    for part, block in zip(parts, _blocks(rows, parts), strict=True):
        if part.shape == (width,):
            is_ids = part.name in _NAMES_OF_IDS
            filler = text_padding.Padding.of(model, "right").token if is_ids else 0
            text = np.take_along_axis(block, columns, 1)
            block = np.pad(text, [(0, 0), (0, width - length)], constant_values=filler)
        blocks.append(block)
    return np.hstack(blocks)[lengths >= length]


@dataclass
class _Findings:
    """What a trial shows, besides the settings."""

    # The layers that came without weights.
    random_layers: list[str]
    notes: list[Remark] = field(default_factory=list)
    # This is set if a trained last layer was replaced only because its labels are not the
    # targets'. It gives the cause and the remedy, for a run whose posterior depends on that layer.
    mismatch: str | None = None


class _Trial:
    """A copy of the model that is tried on a few texts, and is then thrown away."""

    def __init__(
        self, config: ProblemSettings, dataset: Dataset, tokenizer: Tokenizer | None
    ) -> None:
        assert isinstance(config.model, TransformersSettings)
        self.wanted = config.model
        self.dataset = dataset
        self.tokenizer = tokenizer
        self.outputs = likelihood_for(dataset, config.likelihood).model_outputs
        self.model = pretrained(self.wanted, self.outputs)
        self.findings = _Findings(random_layers(self.model, self.wanted))
        self.inputs = self._example_inputs()
        self.texts = text_padding.texts_in(self.inputs)[:_TRIAL_TEXTS]

    def settle(self) -> tuple[TransformersSettings, _Findings]:
        padding, max_length = self._padding_and_length()
        text_padding.pad_for(self.model, padding, max_length)
        head = self._head(max_length)
        settings = replace(self.wanted, padding=padding, max_length=max_length, head=head)
        return settings, self.findings

    def _example_inputs(self) -> dict[str, Tensor]:
        """Gives some training rows, with their `input_ids` and `attention_mask` by name."""
        rows, parts = (
            self.dataset.train.inputs[:_EXAMPLE_ROWS],
            self.dataset.preprocessor.input_parts,
        )
        if self.tokenizer:
            rows, parts = self.tokenizer(rows), self.tokenizer.parts
        ids = next((part for part in parts if part.name in _NAMES_OF_IDS), None)
        if ids is None or ids.dtype == "float" or len(ids.shape) != 1:
            raise UsageError(
                "model=transformers takes each row's token ids as whole numbers. Give each row as "
                "the dict that the tokenizer returns, with input_ids and attention_mask."
            )
        return _named_inputs(self.model, np.asarray(rows), parts)

    def _padding_and_length(self) -> tuple[str, int | None]:
        wanted = self.wanted
        if wanted.padding == "given":
            return wanted.padding, wanted.max_length
        limit = text_padding.position_limit(self.model, self.texts[0])
        asked_for = self.tokenizer.length if self.tokenizer else wanted.max_length
        max_length = min(filter(None, (limit, asked_for)), default=None)

        if wanted.padding in ("auto", "right", "left"):
            for side in ("right", "left") if wanted.padding == "auto" else (wanted.padding,):
                if text_padding.ignores_padding(self.model, side, self.texts, limit):
                    return side, max_length
            if wanted.padding != "auto":
                raise UsageError(
                    f"With model.padding={wanted.padding}, a text's prediction depends on the "
                    "length of the others in its batch. Use model.padding=auto."
                )
        return self._fixed_padding(max_length)

    def _fixed_padding(self, max_length: int | None) -> tuple[str, int]:
        """Where padding has an effect on either side, all texts get one length, in any batch."""
        mask = self.inputs["attention_mask"]
        side = "right" if mask[:, 0].all() else "left"
        side = self.tokenizer.own_side if self.tokenizer else side
        length = min(filter(None, (max_length, self.wanted.max_length or mask.shape[1])))
        text = (
            f"Padding changes this model's outputs, so every text is padded to {length} tokens. "
            "If the texts are shorter, a lower model.max_length is faster."
        )
        self.findings.notes.append(Remark("fixed_padding", text))
        return f"fixed_{side}" if self.wanted.padding == "auto" else self.wanted.padding, length

    def _head(self, max_length: int | None) -> str | list[int]:
        wanted = self.wanted.head
        if wanted in ("new", "given"):
            return wanted
        is_new = _has_part_of(self.findings.random_layers, head_name(self.model))
        if wanted != "auto" and (is_new or len(wanted) != self.outputs):
            raise UsageError(
                f"model.head={wanted} does not fit: the targets need {self.outputs} outputs, and "
                f"the model has {'no' if is_new else 'a'} trained last layer of that size. Use "
                "model.head=auto."
            )
        if is_new:
            return "new"
        order = self._order_by_labels() if wanted == "auto" else wanted
        if order is None:
            return "new"
        if order == sorted(order):
            return "given"
        self._require_reordering(order, max_length)
        return order

    def _order_by_labels(self) -> list[int] | None:
        """Gives the last layer's output for each class or target, if the labels tell."""
        fitted, labels = self.dataset.preprocessor, head_labels(self.model)
        names = fitted.target_names or fitted.class_names
        if self.outputs == 1 and len(names) == 2:
            names = names[1:]  # one logit is that of the second class
        are_unnamed = fitted.target_names and not self.tokenizer
        is_flag = len(names) == 1 and label_key(names[0]) in ("1", "true")
        if self.outputs == fitted.target_count and (not names or are_unnamed or is_flag):
            return list(range(self.outputs))

        order = _matched(names, labels)
        if order is None:
            self._explain_mismatch(names, labels)
            return None
        pairs = (
            f"{labels[output]!r} for {name!r}" for name, output in zip(names, order, strict=True)
        )
        text = f"The model's trained last layer is kept, with its output {listed(pairs)}."
        self.findings.notes.append(Remark("kept_head", text))
        return order

    def _explain_mismatch(self, names: Sequence[str], labels: Sequence[str]) -> None:
        outputs = listed(f"{output} ({label!r})" for output, label in enumerate(labels))
        if len(names) == len(labels):
            example = ",".join(map(str, range(len(labels))))
            cause = f"whose labels do not match {listed(map(repr, names))}"
            remedy = f"give the output for each of those in turn, as in model.head=[{example}]"
        else:
            cause = "which are not known to be those that the likelihood takes"
            remedy = "add model.head=given"
        explanation = (
            f"The model's trained last layer has the outputs {outputs}, {cause}. To keep it, "
            f"{remedy}."
        )
        self.findings.mismatch = f"{explanation} To replace it, add model.head=new."
        self.findings.notes.append(
            Remark("replaced_head", f"{explanation} This run has a new one.")
        )

    @torch.no_grad()
    def _require_reordering(self, order: list[int], max_length: int | None) -> None:
        """Checks that moving the last layer's weights moves the outputs, and does nothing else."""
        length = max_length or len(self.texts[0])
        batch = text_padding.batch_of([text_padding.shortened(self.texts[0], length)])
        with blamed_on("Running the model on a training text"):
            expected = self.model(**batch).logits[:, order]
        reorder_head(self.model, order)
        if not torch.allclose(self.model(**batch).logits, expected, rtol=1e-4, atol=1e-5):
            raise UsageError(
                "The outputs of this model's last layer cannot be brought into the order of the "
                "classes. Add model.head=new, or rename the classes so that they sort as its "
                "outputs do and add model.head=given."
            )


def _matched(names: Sequence[str], labels: Sequence[str]) -> list[int] | None:
    """Finds each name among the labels. Classes numbered from 0 may also be the labels' ids."""
    keys, label_keys = list(map(label_key, names)), list(map(label_key, labels))
    ids = [str(output) for output in range(len(labels))]
    for wanted, offered in ((list(names), list(labels)), (keys, label_keys), (keys, ids)):
        if len(set(wanted)) == len(wanted) and sorted(wanted) == sorted(offered):
            return [offered.index(name) for name in wanted]
    return None
