"""A Hugging Face model for sequence classification, and its tokenizer."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from bdlrun.core.network import named_inputs
from bdlrun.errors import UsageError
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
    except (OSError, ValueError, ImportError) as error:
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


def transformers_model(settings: TransformersSettings, outputs: int) -> nn.Module:
    with _loading(settings.name) as transformers:
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            name_or_folder(settings),
            num_labels=outputs,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **_options(),
        )
    if model.config.pad_token_id is None:  # a decoder finds a text's last token by it
        model.config.pad_token_id = Tokenizer(settings).padding_id
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    layers = (name.rpartition(".")[0] for name, _ in model.named_parameters() if name in new)
    model.new_layers = list(dict.fromkeys(layers))
    if model.new_layers:
        model.fresh_layer = model.new_layers[-1]
    model.register_forward_pre_hook(_without_padding, with_kwargs=True)
    return model.float().eval()


def _without_padding(_: nn.Module, arguments: Any, inputs: dict[str, Any]) -> Any:
    """A hook that cuts off the columns after a batch's longest text, which would only take time."""
    if (mask := inputs.get("attention_mask")) is None or torch.compiler.is_compiling():
        return None
    length = mask.shape[1] - int(mask.any(0).flip(0).int().argmax())
    cut = {name: rows[:, :length] for name, rows in inputs.items() if rows.shape == mask.shape}
    return arguments, inputs | cut


def _tokenizer_source(settings: TransformersSettings) -> str:
    """A folder of adapters may leave the tokenizer to its base model."""
    source = name_or_folder(settings)
    adapters = Path(source, "adapter_config.json")
    if adapters.exists() and not Path(source, "tokenizer_config.json").exists():
        return json.loads(adapters.read_bytes())["base_model_name_or_path"]
    return source


class Tokenizer:
    """Turns texts into rows of one length, which are packed as named inputs are."""

    def __init__(self, settings: TransformersSettings) -> None:
        with _loading(settings.name) as transformers:
            source = _tokenizer_source(settings)
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, **_options())
        # Where its files are missing, the library makes up one that has only the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UsageError(
                f"model.name={settings.name} has no tokenizer. Save the model's own beside it."
            )
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right"
        self._tokenizer, self.padding_id = tokenizer, tokenizer.pad_token_id
        self.length = min(settings.max_length or _MOST_TOKENS, tokenizer.model_max_length)
        self.parts = named_inputs.parts_of(self._tensors([""]))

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
        return np.concatenate([named_inputs.packed(block, self.parts) for block in blocks])

    def fill_their_length(self, rows: np.ndarray) -> np.ndarray:
        """Which of these rows have no padding. Every text that was cut is among them."""
        return rows[:, -1] == 1
