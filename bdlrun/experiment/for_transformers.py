"""Pairs a table's column of text with a Hugging Face model, by way of its tokenizer."""

from dataclasses import replace

from bdlrun.core.network.weights import inferred
from bdlrun.core.remarks import Remark
from bdlrun.core.wording import listed
from bdlrun.data import Split
from bdlrun.errors import UsageError
from bdlrun.experiment.given_model import Load, ModelAndData, as_built_in, pair
from bdlrun.models.transformers import Tokenizer
from bdlrun.settings import ProblemSettings, TransformersSettings


def is_about_text(config: ProblemSettings) -> bool:
    """Whether the inputs are texts. Refuses a model and data that disagree about that."""
    has_text = getattr(config.dataset, "text", None) is not None
    is_transformer = isinstance(config.model, TransformersSettings)
    if has_text and not is_transformer:
        raise UsageError("dataset.text needs a tokenizer. Add model=transformers model.name=NAME.")
    if is_transformer and not has_text and config.dataset.kind != "custom":
        raise UsageError(
            "model=transformers takes text. Use dataset=table with dataset.text=COLUMN, or "
            "dataset=custom for rows that you have tokenized."
        )
    return has_text


def pair_with_text(config: ProblemSettings, load: Load) -> ModelAndData:
    assert isinstance(config.model, TransformersSettings)
    settings = as_built_in(config.dataset)
    texts, tokenizer = load(settings), Tokenizer(config.model)

    def tokenized(split: Split) -> Split:
        return replace(split, inputs=tokenizer(split.inputs[:]))

    dataset = texts.with_splits(tokenized).with_preprocessor(
        input_parts=tokenizer.parts, tokenizer_digest=tokenizer.digest, tokenizer=lambda: tokenizer
    )
    # The inputs have a shape only now that they are tokens.
    fitted = dataset.preprocessor.fit(dataset.train.inputs, None, standardize=False)
    dataset = replace(dataset, preprocessor=fitted)
    paired = pair(replace(config, dataset=settings), lambda _: dataset, None)
    notes = list(paired.notes)
    if cut := int(tokenizer.fill_their_length(dataset.train.inputs[:]).sum()):
        text = f"{cut:,} of the training texts reach {tokenizer.length} tokens, and are cut there."
        notes.append(Remark("cut_texts", text))
    module = paired.model.module
    sampled = {name.rpartition(".")[0] for name in inferred(module)}
    if frozen := [layer for layer in getattr(module, "new_layers", ()) if layer not in sampled]:
        text = (
            f"These layers come without weights, and keep random ones: {listed(frozen)}. "
            "model.infer can name them."
        )
        notes.append(Remark("random_layers", text))
    return replace(paired, fingerprint=texts.fingerprint, notes=notes)
