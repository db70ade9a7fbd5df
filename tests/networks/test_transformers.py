"""`model=transformers`, with tiny models that are built from a config."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import bdlrun as library
from bdlrun.runs.result import Result

transformers = pytest.importorskip("transformers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "very", ",", "n", "a"]
KEYS = [
    "dataset=table",
    "dataset.path=reviews.csv",
    "dataset.target=verdict",
    "dataset.text=review",
]
KEYS += ["model=transformers", "model.name=tiny", "reference=none", "model.max_length=8"]
SHORT = ["method=mclmc", "method.budget=300", "prior.variance=30", "report.enabled=false"]


def save_tiny(config_class=transformers.BertConfig, words=WORDS, **keys):
    Path("tiny").mkdir(exist_ok=True)
    Path("tiny/vocab.txt").write_text("\n".join(words))
    transformers.BertTokenizerFast.from_pretrained("tiny").save_pretrained("tiny")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = config_class(vocab_size=len(words), initializer_range=0.3, **sizes, **keys)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained("tiny")


@pytest.fixture
def reviews(bdlrun):
    save_tiny(intermediate_size=16)
    rng, verdicts = np.random.default_rng(0), ["good", "bad"] * 40
    texts = [f"{'very ' * rng.integers(3)}{v}{', film' * rng.integers(4)}" for v in verdicts]
    frame = pd.DataFrame({"stars": rng.random(80), "review": texts, "verdict": verdicts})
    frame.to_csv("reviews.csv", index=False)
    return frame


def own_probabilities(posterior, texts):
    """By Hugging Face's own model and tokenizer, one text at a time and without padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("tiny").eval()
    rows = [tokenizer(text, truncation=True, max_length=8, return_tensors="pt") for text in texts]
    found = []
    for theta in posterior.theta:
        model.load_state_dict(posterior.state_dict_of(theta))
        with torch.no_grad():
            found.append(torch.cat([model(row.input_ids).logits.softmax(-1) for row in rows]))
    return torch.stack(found).mean(0)


def test_one_command_gives_a_last_layer_posterior_that_predicts_from_text(bdlrun, reviews):
    outcome = bdlrun(*KEYS, *SHORT[:-1], "posterior.max_bytes=600")
    assert "MLP kernel" in outcome.err
    assert "'stars': the model takes only the text" in outcome.err
    assert "reach 8 tokens" in outcome.err
    assert Result.load(outcome.folder).record["parameters"] == 2 * 17
    assert outcome.metrics["accuracy"] > 0.8

    texts, posterior = (
        ["Good film", "very very bad, film, film, film", "N/A"],
        library.load(outcome.folder),
    )
    expected = own_probabilities(posterior, texts)
    np.testing.assert_allclose(posterior.predict(texts).probs, expected, atol=1e-4)
    np.testing.assert_allclose(posterior.predict_frame(texts).prob_good, expected[:, 1], atol=1e-4)
    pd.DataFrame({"id": range(3), "review": texts}).to_csv("new.csv", index=False)
    Path("new.txt").write_text("\n".join(texts))
    for name in ("new.csv", "new.txt"):
        assert bdlrun("predict", outcome.folder, name, "--out", f"{name}.csv").status == 0
        found = pd.read_csv(f"{name}.csv")
        np.testing.assert_allclose(found.prob_good, expected[:, 1], atol=1e-4)
        assert found.note.fillna("").tolist() == ["", "cut at 8 tokens", ""]
    assert posterior.score("reviews.csv")["accuracy"] > 0.7

    tokenizer = json.loads(Path("tiny/tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"good": 6, "bad": 5}
    Path("tiny/tokenizer.json").write_text(json.dumps(tokenizer))
    assert "tokenizer" in bdlrun("predict", outcome.folder, "new.txt").err


def test_a_decoder_finds_the_last_token_under_padding(bdlrun, reviews):
    save_tiny(transformers.GPT2Config, bos_token_id=2, eos_token_id=3)
    posterior = library.load(bdlrun(*KEYS, *SHORT, "posterior.max_bytes=600").folder)
    texts = ["good", "very very bad, film"]
    expected = own_probabilities(posterior, texts)
    np.testing.assert_allclose(posterior.predict(texts).probs, expected, atol=1e-4)


def test_lora_adapters_are_inferred_by_name(bdlrun, reviews):
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(Path("tiny").absolute())
    peft.get_peft_model(base, peft.LoraConfig(r=2)).save_pretrained("adapter")
    keys = ["model.name=adapter", "model.infer=[last_layer,*lora_*]", "prior.mean=weights"]
    outcome = bdlrun(*KEYS, *keys, "method=map", "method.epochs=3", SHORT[-1])
    about = json.loads((outcome.folder / "posterior" / "posterior.json").read_text())
    assert sum("lora_" in each["name"] for each in about["parameters"]) == 4
    assert Result.load(outcome.folder).record["parameters"] == 4 * 32 + 2 * 17
    assert library.load(outcome.folder).predict(["good"]).probs.shape == (1, 2)


def test_sample_takes_a_model_with_its_own_collator(reviews):
    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("tiny")
    model.bert.requires_grad_(False)
    rows = [{**tokenizer(r.review), "label": r.Index % 2} for r in reviews.itertuples()]
    loader = torch.utils.data.DataLoader(
        rows, 8, collate_fn=transformers.DataCollatorWithPadding(tokenizer)
    )
    method, prior = (
        library.methods.Laplace(chains=1),
        library.priors.Gaussian(variance=30),
    )
    posterior = library.sample(model, loader, method, prior)
    batch = next(iter(loader))
    assert (posterior.predictive(batch).probs.argmax(1) == batch["labels"]).float().mean() > 0.8


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["model.name=nowhere"], "model.name=nowhere cannot be loaded"),
        (["model.name=null"], "model.name"),
        (["dataset.text=null"], "dataset.text=COLUMN"),
        (["dataset.text=reveiw"], "'review'"),
        (["dataset.text=verdict"], "both dataset.target and dataset.text"),
    ],
)
def test_mistakes_are_explained(bdlrun, reviews, keys, message):
    outcome = bdlrun(*KEYS, *keys)
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err


def test_text_needs_a_model_with_a_tokenizer(bdlrun, reviews):
    assert "Add model=transformers" in bdlrun(*KEYS[:4]).err
