"""A Hugging Face model for sequence classification, and its tokenizer."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from bdlrun.core.network import named_inputs
from bdlrun.errors import UsageError
from bdlrun.models.text_padding import pad_for
from bdlrun.settings import TransformersSettings

# A text is cut to this many tokens, unless `model.max_length` says otherwise.
_MOST_TOKENS = 512
# The tokenizer returns Python lists, so it gets only this many texts at a time.
_TEXTS_AT_ONCE = 1000


@contextmanager
def _loading(name: str | None) -> Iterator[Any]:
    """Yields the library, silenced, and reports a failure to load as the user's mistake."""
    try:
        import transformers
    except ImportError as error:
        raise UsageError(
            "model=transformers needs bdlrun's transformers extra. In its folder: "
            "pip install '.[transformers]'"
        ) from error
    # The library would report a new last layer, which is expected, as a fault.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise UsageError(
            f"model.name={name} cannot be loaded: {str(error).strip().splitlines()[0]} Give the "
            "name of a model on the Hugging Face Hub, or a folder that save_pretrained wrote."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def name_or_folder(settings: TransformersSettings) -> str:
    folder = Path(str(settings.name)).expanduser()
    return str(folder.absolute() if folder.is_dir() else settings.name)


def _options() -> dict[str, bool]:
    """A stored run may name any model, so none may bring code of its own."""
    return {"local_files_only": bool(os.environ.get("BDLRUN_OFFLINE")), "trust_remote_code": False}


def pretrained(settings: TransformersSettings, outputs: int) -> Any:
    """Loads the model as it was saved. Its `new_layers` are those that came without weights."""
    with _loading(settings.name) as transformers:
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            name_or_folder(settings),
            num_labels=outputs,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **_options(),
        )
    config = model.config.get_text_config()
    if getattr(config, "pad_token_id", None) is None:  # a decoder finds a text's last token by it
        config.pad_token_id = Tokenizer(settings).padding_id(config.vocab_size)
    # Some versions report a weight of another size by its name, and others add the two shapes.
    resized = (key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
    new = {*report["missing_keys"], *resized}
    model.new_layers = layers_of(name for name, _ in model.named_parameters() if name in new)
    return model.float().eval()


def transformers_model(settings: TransformersSettings, outputs: int) -> nn.Module:
    """Builds the model for settings whose `head` and `padding` have been settled."""
    model = pretrained(settings, outputs)
    if settings.head == "new":
        _renew_head(model)
    elif settings.head != "given":
        reorder_head(model, settings.head)
    if model.new_layers:
        model.fresh_layer = model.new_layers[-1]
    pad_for(model, settings.padding, settings.max_length)
    return model


def layers_of(parameter_names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] for name in parameter_names))


def random_layers(model: Any, settings: TransformersSettings) -> list[str]:
    """Names the layers of a `pretrained` model whose weights were drawn at random.

    For a folder of adapters, the library reports either on them or on their base model, depending
    on its version. Such a model is loaded once more, to see which weights come out differently.
    """
    if not getattr(model, "peft_config", None):
        return model.new_layers
    again = pretrained(settings, model.config.num_labels)
    pairs = zip(model.named_parameters(), again.parameters(), strict=True)
    names = (name for (name, first), second in pairs if not torch.equal(first, second))
    # Where the adapters bring their own copy of a layer, the original is not used.
    return layers_of(name for name in names if ".original_module." not in name)


def head_name(model: Any) -> str:
    """Names the last layer, which has a row of weights for each output."""
    names = [
        name.removesuffix(".base_layer")  # LoRA keeps a layer under this name, beside its adapters
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
        and layer.out_features == model.config.num_labels
        and ".lora_" not in name
    ]
    if not names:
        raise UsageError(
            "The model's last layer was not found, so its outputs cannot be matched to the "
            "targets. If they are in the classes' sorted order, add model.head=given."
        )
    return names[-1]


def head_labels(model: Any) -> list[str]:
    return [str(label) for _, label in sorted(model.config.id2label.items())]


@torch.no_grad()
def reorder_head(model: Any, order: list[int]) -> None:
    """Makes the model's output `order[i]` its output `i`.

    The weights are moved, not the outputs, so that the last layer stays one that the kernels take.
    """
    for name, tensor in model.get_submodule(head_name(model)).named_parameters():
        if not name.startswith("lora_A."):
            tensor.copy_(tensor[order])
    labels = head_labels(model)
    _set_labels(model, [labels[output] for output in order])


def _renew_head(model: Any) -> None:
    if (name := head_name(model)) in model.new_layers:
        return
    for layer in model.get_submodule(name).modules():
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()
    model.new_layers.append(name)
    _set_labels(model, [f"LABEL_{output}" for output in range(model.config.num_labels)])


def _set_labels(model: Any, labels: list[str]) -> None:
    model.config.id2label = dict(enumerate(labels))
    model.config.label2id = {label: output for output, label in enumerate(labels)}


def _tokenizer_source(settings: TransformersSettings) -> str:
    """A folder of adapters may leave the tokenizer to its base model."""
    source = name_or_folder(settings)
    adapters = Path(source, "adapter_config.json")
    if adapters.exists() and not Path(source, "tokenizer_config.json").exists():
        return json.loads(adapters.read_bytes())["base_model_name_or_path"]
    return source


class Tokenizer:
    """Turns texts into rows of one length, which are packed as named inputs are.

    The rows are always padded on the right. The model pads each batch anew, as it needs.

    Attributes:
        length: The number of tokens in a row.
        own_side: The side on which the model's own tokenizer pads.
    """

    def __init__(self, settings: TransformersSettings) -> None:
        with _loading(settings.name) as transformers:
            source = _tokenizer_source(settings)
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, **_options())
        # Where its files are missing, the library makes up one that has only the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UsageError(
                f"model.name={settings.name} has no tokenizer. Save the model's own beside it."
            )
        self._spare_ids = [tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id]
        if settings.padding != "given":
            # A decoder reads the last token that is no padding, so one that closes each text is
            # the last choice.
            closing = tokenizer("")["input_ids"][-1:]
            self._spare_ids.sort(key=closing.__contains__)
        self._tokenizer, self._name = tokenizer, settings.name
        self.own_side: str = tokenizer.padding_side
        self.length: int = min(settings.max_length or _MOST_TOKENS, tokenizer.model_max_length)
        tokenizer.padding_side = "right"
        any_token = tokenizer.convert_ids_to_tokens(0)  # the mask says where the padding is
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or any_token

    def padding_id(self, vocabulary_size: int) -> int:
        """Gives a token to pad with, for a model whose config names none."""
        for token in self._spare_ids:
            if token is not None and token < vocabulary_size:
                return token
        raise UsageError(
            f"model.name={self._name} has no token to pad with. Set pad_token_id in its "
            "config.json to a token that no text contains."
        )

    @property
    def parts(self) -> named_inputs.Parts:
        return named_inputs.parts_of(self._tensors([""]))

    @property
    def digest(self) -> str:
        """A hash of its vocabulary, and of how it treats case, accents and punctuation."""
        example = self._tokenizer("An Example: naïve, UNUSUAL  words!")["input_ids"]
        content = json.dumps([self._tokenizer.get_vocab(), example, self.length], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()

    def _tensors(self, texts: Sequence[str]) -> dict[Any, torch.Tensor]:
        options = {"padding": "max_length", "truncation": True, "max_length": self.length}
        found = self._tokenizer(list(texts), return_attention_mask=True, **options)
        return {
            name: torch.from_numpy(np.array(found[name]))
            for name in ("input_ids", "attention_mask")
        }

    def __call__(self, texts: Sequence[str] | np.ndarray) -> np.ndarray:
        starts = range(0, len(texts), _TEXTS_AT_ONCE)
        blocks = (self._tensors(list(texts[start : start + _TEXTS_AT_ONCE])) for start in starts)
        parts = self.parts
        return np.concatenate([named_inputs.packed(block, parts) for block in blocks])

    def fill_their_length(self, rows: np.ndarray) -> np.ndarray:
        """Which of these rows have no padding. Every text that was cut is among them."""
        return rows[:, -1] == 1
