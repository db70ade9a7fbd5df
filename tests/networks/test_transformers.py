"""`model=transformers`, with tiny models that are built from a config."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import bdlrun as library
from bdlrun.cli.composition import compose_config
from bdlrun.experiment.assembly import assemble
from bdlrun.runs.result import Result
from tests.commands import SHORT_HMC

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
    frame = pd.DataFrame({"id": range(3), "review": texts})
    np.testing.assert_allclose(posterior.predict(frame).probs, expected, atol=1e-4)
    np.testing.assert_allclose(posterior.predictive(frame).probs, expected, atol=1e-4)
    frame.to_csv("new.csv", index=False)
    Path("new.txt").write_text("\n".join(texts))
    for name in ("new.csv", "new.txt"):
        assert bdlrun("predict", outcome.folder, name, "--out", f"{name}.csv").status == 0
        found = pd.read_csv(f"{name}.csv")
        np.testing.assert_allclose(found.prob_good, expected[:, 1], atol=1e-4)
        assert found.note.fillna("").tolist() == ["", "cut at 8 tokens", ""]
    assert posterior.score("reviews.csv")["accuracy"] > 0.7
    Path("blank.txt").write_text("\n \n")
    assert "blank.txt is empty" in bdlrun("predict", outcome.folder, "blank.txt").err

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
        (["model.head=[1,1]"], "each output once"),
        (["model.head=[1,0]"], "no trained last layer"),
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


# A trained head.

# Under so narrow a prior, the posterior is the given model itself.
AS_GIVEN = ["prior.mean=weights", "prior.variance=1e-12", "method=map", "method.epochs=1"]
AS_GIVEN += ["method.optimizer.lr=1e-9", "report.enabled=false"]
TEXTS = ["good", "very very bad, film", "very good, film"]


def save_classifier(labels, config_class=transformers.BertConfig, **keys):
    save_tiny(config_class, **({"intermediate_size": 16} | keys))
    names = {"id2label": dict(enumerate(labels)), "num_labels": len(labels)}
    model = transformers.AutoModelForSequenceClassification.from_pretrained("tiny", **names)
    for name, tensor in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(tensor, std=0.3)
    model.save_pretrained("tiny")
    return model.eval()


@torch.no_grad()
def unpadded_probabilities(model, texts=TEXTS, max_length=8):
    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
    rows = tokenizer(texts, truncation=True, max_length=max_length)["input_ids"]
    return torch.cat([model(input_ids=torch.tensor([ids])).logits.softmax(-1) for ids in rows])


def notes_of(outcome):
    return {note.code: note.text for note in Result.load(outcome.folder).remarks("note")}


@pytest.mark.parametrize(
    ("labels", "classes", "keys", "order"),
    [
        (["Good", "PLAIN", "bad"], ["bad", "good", "plain"], [], [2, 0, 1]),
        (["bad", "good"], ["bad", "good"], [], [0, 1]),
        (["positive", "negative"], [0, 1], [], [0, 1]),
        (["1", "0"], [0, 1], [], [1, 0]),
        (["LABEL_0", "LABEL_1"], ["bad", "good"], ["model.head=[1,0]"], [1, 0]),
    ],
)
def test_a_trained_head_is_matched_by_its_labels(bdlrun, reviews, labels, classes, keys, order):
    expected = unpadded_probabilities(save_classifier(labels))[:, order]
    reviews.assign(verdict=np.resize(classes, 80)).to_csv("reviews.csv", index=False)
    posterior = library.load(bdlrun(*KEYS, *AS_GIVEN, *keys).folder)
    np.testing.assert_allclose(posterior.predict(TEXTS).probs, expected, atol=1e-4)


def test_a_frozen_head_is_matched_again_when_the_run_is_opened(bdlrun, reviews):
    expected = unpadded_probabilities(save_classifier(["good", "bad"]))[:, [1, 0]]
    outcome = bdlrun(*KEYS, *AS_GIVEN, "model.infer=[bert.pooler]")
    assert "'bad' for 'bad'" in notes_of(outcome)["kept_head"]
    Path("new.txt").write_text("\n".join(TEXTS))
    assert bdlrun("predict", outcome.folder, "new.txt", "--out", "new.csv").status == 0
    np.testing.assert_allclose(pd.read_csv("new.csv").prob_good, expected[:, 1], atol=1e-4)
    assert bdlrun("score", outcome.folder, *SHORT_HMC).status == 0


def test_several_labels_are_matched_by_their_columns(bdlrun, reviews):
    model = save_classifier(["rude", "long"])
    reviews.assign(long=[0, 1] * 40, rude=[0, 0, 1, 1] * 20).to_csv("reviews.csv", index=False)
    posterior = library.load(bdlrun(*KEYS, *AS_GIVEN, "dataset.target=[long,rude]").folder)
    weights = posterior.state_dict_of(posterior.theta[0])["classifier.weight"]
    torch.testing.assert_close(weights, model.classifier.weight.flip(0), atol=1e-4, rtol=0)


@pytest.mark.parametrize("keys", [AS_GIVEN, [*AS_GIVEN[1:], "model.infer=[bert.pooler]"]])
def test_other_labels_stop_a_run_that_depends_on_the_head(bdlrun, reviews, keys):
    save_classifier(["spam", "ham"])
    outcome = bdlrun(*KEYS, *keys)
    assert outcome.status == 2
    for text in ("0 ('spam'), 1 ('ham')", "'bad', 'good'", "model.head=[0,1]", "model.head=new"):
        assert text in outcome.err
    assert bdlrun(*KEYS, *keys, "model.head=[0,1]").status == 0


def test_other_labels_get_a_new_head_where_it_is_only_the_start(bdlrun, reviews):
    save_classifier(["spam", "ham"])
    outcome = bdlrun(*KEYS, *AS_GIVEN[1:])
    assert "replaced_head" in notes_of(outcome)
    assert Result.load(outcome.folder).config.model.head == "new"


def prior_mean(*keys):
    problem = assemble(compose_config([*KEYS, *AS_GIVEN, *keys])).problem
    return problem.prior.mean


@pytest.mark.parametrize(("labels", "keys"), [("abc", []), (["bad", "good"], ["model.head=new"])])
def test_a_replaced_head_has_its_prior_at_zero(reviews, labels, keys):
    save_classifier(labels)
    assert not prior_mean(*keys).any()


def test_a_head_that_predicts_a_quantity_keeps_its_scale(bdlrun, reviews):
    model, tokenizer = (
        save_classifier(["stars"]),
        transformers.AutoTokenizer.from_pretrained("tiny"),
    )
    with torch.no_grad():
        model.classifier.bias += 50
        options = {"padding": True, "truncation": True, "max_length": 8, "return_tensors": "pt"}
        stars = model(**tokenizer(list(reviews.review), **options)).logits[:, 0].numpy()
    model.save_pretrained("tiny")
    reviews.assign(stars=stars).to_csv("reviews.csv", index=False)
    outcome = bdlrun(*KEYS, *AS_GIVEN, "dataset.target=stars", "likelihood.noise_std=0.1")
    assert outcome.metrics["rmse"] < 1e-3
    result = Result.load(outcome.folder)
    assert assemble(result.config).identity["data"] == result.record["identity"]["data"]


def test_two_classes_are_not_taken_for_a_mean_and_a_deviation(bdlrun, reviews):
    save_classifier(["bad", "good"])
    assert "model.head=new" in bdlrun(*KEYS, *AS_GIVEN, "dataset.target=stars").err


@pytest.mark.parametrize("has_head", [False, True])
def test_adapters_keep_a_head_only_if_they_bring_one(reviews, has_head):
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(Path("tiny").absolute())
    head = torch.cat([base.classifier.weight.flip(0).flatten(), base.classifier.bias]).detach()
    config = peft.LoraConfig(r=2, task_type="SEQ_CLS" if has_head else None)
    peft.get_peft_model(base, config).save_pretrained("adapter")
    found = prior_mean("model.name=adapter", *(["model.head=[1,0]"] if has_head else []))
    torch.testing.assert_close(found, head * has_head)


# Padding, and the limit of positions.

BART = {"pad_token_id": 0, "eos_token_id": 3, "decoder_layers": 1, "decoder_attention_heads": 2}
BART |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
XLNET = {"d_model": 16, "n_head": 2, "d_inner": 16, "pad_token_id": 0}


@pytest.mark.parametrize(
    ("config_class", "keys", "side"),
    [
        (transformers.BertConfig, {}, "right"),
        # Its tokenizer pads with another token than the one that it looks for.
        (transformers.LlamaConfig, {"pad_token_id": 4}, "right"),
        # It classifies the token that closes a text, and needs one in every row.
        (transformers.BartConfig, BART, "right"),
        # It classifies the last column.
        (transformers.XLNetConfig, XLNET, "left"),
    ],
)
def test_a_text_is_predicted_as_without_padding(bdlrun, reviews, config_class, keys, side):
    expected = unpadded_probabilities(save_classifier(["bad", "good"], config_class, **keys))
    outcome = bdlrun(*KEYS, *AS_GIVEN)
    assert Result.load(outcome.folder).config.model.padding == side
    posterior = library.load(outcome.folder)
    np.testing.assert_allclose(posterior.predict(TEXTS).probs, expected, atol=1e-4)
    np.testing.assert_allclose(posterior.predict(TEXTS[:1]).probs, expected[:1], atol=1e-4)


def test_a_decoder_is_not_padded_with_the_token_that_closes_its_texts(bdlrun, reviews):
    model = save_classifier(["bad", "good"], transformers.LlamaConfig, pad_token_id=None)
    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
    tokenizer.pad_token = tokenizer.sep_token
    tokenizer.save_pretrained("tiny")
    expected = unpadded_probabilities(model)
    posterior = library.load(bdlrun(*KEYS, *AS_GIVEN).folder)
    np.testing.assert_allclose(posterior.predict(TEXTS).probs, expected, atol=1e-4)


def test_a_side_that_changes_the_outputs_is_refused(bdlrun, reviews):
    assert "Use model.padding=auto" in bdlrun(*KEYS, *AS_GIVEN, "model.padding=left").err


def test_a_model_that_sees_its_padding_always_gets_the_same(bdlrun, reviews):
    keys = {"embedding_size": 16, "pad_token_id": 0}
    model = save_classifier(["bad", "good"], transformers.ConvBertConfig, **keys)
    outcome = bdlrun(*KEYS, *AS_GIVEN)
    assert "8 tokens" in notes_of(outcome)["fixed_padding"]
    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
    batch = tokenizer(TEXTS[:1], padding="max_length", max_length=8, return_tensors="pt")
    expected = model(**batch).logits.softmax(-1).detach()
    posterior = library.load(outcome.folder)
    for texts in (TEXTS, TEXTS[:1]):
        np.testing.assert_allclose(posterior.predict(texts).probs[:1], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("config_class", "limit"),
    [
        (transformers.BertConfig, 12),
        (transformers.RobertaConfig, 10),
        (transformers.GPT2Config, 12),
    ],
)
def test_texts_are_cut_at_the_last_position(bdlrun, reviews, config_class, limit):
    model = save_classifier(["bad", "good"], config_class, max_position_embeddings=12)
    texts = ["very good, " * 10]
    posterior = library.load(bdlrun(*KEYS[:-1], *AS_GIVEN).folder)
    found = posterior.predict_frame(texts)
    assert found.note.tolist() == [f"cut at {limit} tokens"]
    expected = unpadded_probabilities(model, texts, limit)
    np.testing.assert_allclose(found.prob_good, expected[:, 1], atol=1e-4)


OWN_ROWS = """
import pandas, torch, transformers

def rows(side="left", length=12, names=("input_ids", "attention_mask")):
    frame = pandas.read_csv("reviews.csv")
    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny", padding_side=side)
    found = tokenizer(list(frame.review), padding="max_length", max_length=length)
    return torch.utils.data.StackDataset(
        labels=torch.tensor((frame.verdict == "good").tolist()).long(),
        **{name: torch.tensor(found[name]) for name in names},
    )
"""
CUSTOM = ["dataset=custom", "dataset.factory=own.py:rows", *KEYS[4:-1], *AS_GIVEN]


@pytest.mark.parametrize("names", [["input_ids", "attention_mask"], ["input_ids"]])
def test_rows_that_the_user_padded_are_padded_anew(bdlrun, reviews, names):
    expected = unpadded_probabilities(save_classifier(["1", "0"]))[:, [1, 0]]
    Path("own.py").write_text(OWN_ROWS)
    posterior = library.load(bdlrun(*CUSTOM, f"+dataset.options.names=[{','.join(names)}]").folder)
    for side in ("left", "right"):
        tokenizer = transformers.AutoTokenizer.from_pretrained("tiny", padding_side=side)
        batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
        found = posterior.predict({name: batch[name] for name in names}).probs
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_rows_beyond_the_last_position_are_refused(bdlrun, reviews):
    save_classifier(["0", "1"], max_position_embeddings=8)
    Path("own.py").write_text(OWN_ROWS)
    outcome = bdlrun(*CUSTOM)
    assert (outcome.status, "truncation=True, max_length=8" in outcome.err) == (2, True)


def test_a_run_from_before_the_settings_keeps_its_head_and_padding(bdlrun, reviews):
    expected = unpadded_probabilities(save_classifier(["good", "bad"]))
    keys = "model.head=given", "model.padding=given", "model.infer=[bert.pooler]"
    folder = bdlrun(*KEYS, *AS_GIVEN, *keys).folder
    path = folder / "posterior" / "posterior.json"
    stored = json.loads(path.read_text())
    del stored["model"]["head"], stored["model"]["padding"]
    path.write_text(json.dumps(stored | {"format_version": 3}))
    np.testing.assert_allclose(library.load(folder).predict(TEXTS).probs, expected, atol=1e-4)


@pytest.mark.parametrize("config_class", [transformers.RobertaConfig, transformers.LlamaConfig])
def test_a_whole_model_passes_the_checks_of_a_module(bdlrun, reviews, config_class):
    save_classifier(["good", "bad"], config_class, pad_token_id=0)
    outcome = bdlrun(*KEYS, *AS_GIVEN, "model.infer=all")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("tiny").eval()
    expected = unpadded_probabilities(model)[:, [1, 0]]
    found = library.load(outcome.folder).predict(TEXTS).probs
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_run_on_texts_is_exported_with_its_log_likelihood(bdlrun, reviews):
    pytest.importorskip("arviz_base")
    model = save_classifier(["bad", "good"])
    result = Result.load(bdlrun(*KEYS, *AS_GIVEN, "dataset.test_share=0.5").folder)
    found = result.to_arviz().log_likelihood["y"].values.ravel()
    chances = unpadded_probabilities(model, list(reviews.review))[range(80), [1, 0] * 40]
    assert len(found) == 40
    assert np.abs(found[:, None] - chances.log().numpy()).min(1).max() < 1e-4
