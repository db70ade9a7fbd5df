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

_MOST_TOKENS, _TEXTS_AT_ONCE = 512, 1000


@contextmanager
def _loading(name: str | None) -> Iterator[Any]:
    try:
        import transformers
    except ImportError as error:
        raise UsageError(
            "model=transformers needs bdlrun's transformers extra. In its folder: "
            "pip install '.[transformers]'"
        ) from error
    # It would report a new last layer, which is expected, as a fault.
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
    """The columns after a batch's longest text would only take time."""
    if (mask := inputs.get("attention_mask")) is None or torch.compiler.is_compiling():
        return None
    length = mask.shape[1] - int(mask.any(0).flip(0).int().argmax())
    cut = {name: each[:, :length] for name, each in inputs.items() if each.shape == mask.shape}
    return arguments, inputs | cut


def _of_tokenizer(settings: TransformersSettings) -> str:
    """A folder of adapters may leave the tokenizer to its base model."""
    source = name_or_folder(settings)
    adapters, own = Path(source, "adapter_config.json"), Path(source, "tokenizer_config.json")
    if adapters.exists() and not own.exists():
        return json.loads(adapters.read_bytes())["base_model_name_or_path"]
    return source


class Tokenizer:
    """From texts to rows of one length, packed as named inputs are."""

    def __init__(self, settings: TransformersSettings) -> None:
        with _loading(settings.name) as transformers:
            own = transformers.AutoTokenizer.from_pretrained(_of_tokenizer(settings), **_options())
        if len(own) <= len(own.all_special_ids):  # as is made up where the files are missing
            raise UsageError(
                f"model.name={settings.name} has no tokenizer. Save the model's own beside it."
            )
        own.pad_token, own.padding_side = own.pad_token or own.eos_token, "right"
        self._own, self.padding_id = own, own.pad_token_id
        self.length = min(settings.max_length or _MOST_TOKENS, own.model_max_length)
        self.parts = named_inputs.parts_of(self._tensors([""]))

    @property
    def digest(self) -> str:
        """Of its vocabulary, and of how it treats case, accents and punctuation."""
        example = self._own("An Example: naïve, UNUSUAL  words!")["input_ids"]
        content = json.dumps([self._own.get_vocab(), example, self.length], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()

    def _tensors(self, texts: Sequence[str]) -> dict[Any, torch.Tensor]:
        options = {"padding": "max_length", "truncation": True, "max_length": self.length}
        found = self._own(list(texts), return_attention_mask=True, **options)
        return {
            name: torch.from_numpy(np.array(found[name]))
            for name in ("input_ids", "attention_mask")
        }

    def __call__(self, texts: Sequence[str] | np.ndarray) -> np.ndarray:
        blocks = (list(texts[i : i + _TEXTS_AT_ONCE]) for i in range(0, len(texts), _TEXTS_AT_ONCE))
        return np.concatenate([named_inputs.packed(self._tensors(b), self.parts) for b in blocks])

    def fill_their_length(self, rows: np.ndarray) -> np.ndarray:
        """Which of these rows have no padding, as those that were cut do not."""
        return rows[:, -1] == 1
