"""Torchvision's networks, and folders of pictures."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from PIL import Image

from bdlrun.data import load_dataset
from bdlrun.errors import UsageError
from bdlrun.models import build_model
from bdlrun.runs.result import Result
from bdlrun.settings import ImagesSettings, TorchvisionSettings
from tests.networks.given import QUIET, seeded

NAME = "shufflenet_v2_x0_5"
PICTURES = ("dataset=images", "dataset.path=train", "dataset.test_path=test", *QUIET)
MODEL = ("model=torchvision", f"model.name={NAME}")
STILL = (
    "method=map",
    "method.epochs=1",
    "method.optimizer.lr=1e-12",
    "method.optimizer.final_lr=0",
)


@pytest.fixture(autouse=True)
def pictures(in_an_empty_folder):
    rng = np.random.default_rng(0)
    for part, count in (("train", 4), ("test", 2)):
        for name in ("ant", "bee", "fly"):
            Path(part, name).mkdir(parents=True)
            for number in range(count):
                image = Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8))
                image = image.resize(rng.integers(40, 400, 2).tolist())
                image.save(f"{part}/{name}/{number}.png", compress_level=0)


def network(classes):
    from torchvision.models import get_model

    module = seeded(lambda: get_model(NAME, num_classes=classes))
    for layer in module.modules():
        layer.momentum = 1.0
    module(torch.randn(8, 3, 64, 64, generator=torch.Generator().manual_seed(0)))
    return module.eval()


@pytest.mark.parametrize("file", ["own.pt", "own.safetensors"])
def test_a_run_and_predict_compute_what_torchvision_does(bdlrun, file):
    from torchvision.models import get_model_weights

    module, paths = network(3), sorted(Path("test").rglob("*.png"))
    (torch.save if file.endswith("pt") else safetensors.torch.save_file)(module.state_dict(), file)
    prepare = get_model_weights(NAME).DEFAULT.transforms()
    expected = (
        module(torch.stack([prepare(Image.open(path)) for path in paths])).softmax(1).detach()
    )
    folder = bdlrun(
        *PICTURES, *MODEL, f"model.weights={file}", "model.infer=last_layer", *STILL
    ).folder
    np.testing.assert_allclose(Result.load(folder).predictions()["probs"], expected, atol=1e-4)
    assert expected.std(0).max() > 1e-3
    assert bdlrun("predict", folder, "test", "--out", "new.csv").status == 0
    np.testing.assert_allclose(pd.read_csv("new.csv").filter(like="prob_"), expected, atol=1e-4)


def test_other_classes_get_a_fresh_head_and_other_weights_another_run(bdlrun):
    torch.save({"state_dict": (state := network(7).state_dict())}, "own.pt")
    command = (*PICTURES, *MODEL, "model.weights=own.pt", "model.size=32", "model.infer=fc", *STILL)
    first = bdlrun(*command)
    assert "its layer fc is new" in first.out
    assert Result.load(first.folder).record["parameters"] == 3 * 1025
    state["conv1.0.weight"][0] += 0.01
    torch.save(state, "own.pt")
    assert bdlrun(*command).folder != first.folder
    assert "is not the one" in bdlrun("predict", first.folder, "test").err


def loaded(name, state, size=None):
    torch.save(state, "own.pth")
    settings = TorchvisionSettings(name=name, weights="own.pth", size=size)
    return build_model(settings, (3, 8, 8), 3)


@pytest.mark.parametrize("auxiliary", ["absent", "replaced"])
def test_auxiliary_heads_need_not_fit(auxiliary):
    from torchvision.models import googlenet

    own = googlenet(num_classes=3, aux_logits=auxiliary == "replaced", init_weights=False)
    assert torch.equal(loaded("googlenet", own.state_dict()).fc.weight, own.fc.weight)


@pytest.mark.parametrize("name", ["densenet121", "mnasnet0_5"])
def test_a_plain_dict_under_the_published_names_loads(name):
    from torchvision.models import get_model

    state = get_model(name, num_classes=3).state_dict()
    published = {
        re.sub(r"(layer\d+\.\D+)(\d\.)", r"\1.\2", key) if "dense" in key else key: tensor
        for key, tensor in state.items()
        if "num_batches" not in key
    }
    torch.testing.assert_close(loaded(name, published).state_dict(), state)


def test_a_vision_transformer_follows_the_size(monkeypatch):
    from torchvision import models

    def small(*_, image_size=224, **__):
        return models.VisionTransformer(image_size, 16, 1, 2, 8, 8, num_classes=3)

    monkeypatch.setattr(models, "get_model", small)
    own, pixels = small(image_size=32).eval(), torch.rand(2, 3, 32, 32)
    torch.nn.init.normal_(own.heads.head.weight)
    state = {
        key.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): tensor
        for key, tensor in own.state_dict().items()
    }
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    torch.testing.assert_close(loaded("vit_b_16", state, 32)(pixels), own((pixels - mean) / std))
    larger = loaded("vit_b_16", state, 48)
    assert (larger(pixels).shape, larger.encoder.pos_embedding.shape[1]) == ((2, 3), 10)
    for size, message in ((None, "model.size=32"), (40, "multiple of")):
        with pytest.raises(UsageError, match=message):
            loaded("vit_b_16", state, size)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("model.name=resnet19", "nearest names are resnet18"),
        ("model.weights=V3", "one of IMAGENET1K_V1"),
        ("model.name=regnet_y_400mf model.weights=DEFAULT", "could not be downloaded"),
        ("model.weights=absent.pt", "does not exist"),
        ("model.weights=junk.safetensors", "damaged"),
        ("model.weights=whole.pt", "can run code"),
        ("model.weights=other.pt", "does not hold the weights"),
        ("dataset.standardize=true", "Leave dataset.standardize out"),
        ("dataset.size=100", "model.size"),
        ("model.infer=last_layer", "Add model.weights=DEFAULT"),
    ],
)
def test_mistakes_are_explained(bdlrun, monkeypatch, keys, message):
    monkeypatch.setenv("TORCH_HOME", "hub")
    Path("junk.safetensors").write_text("junk")
    torch.save(torch.nn.Linear(1, 1), "whole.pt")
    torch.save(torch.nn.Linear(1, 1).state_dict(), "other.pt")
    outcome = bdlrun(*PICTURES, *MODEL, *STILL, *keys.split())
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err


def test_pictures_are_kept_small_and_any_model_takes_them(bdlrun):
    dataset = load_dataset(ImagesSettings(path="train", size=16), Path())
    assert (dataset.train.inputs.shape, dataset.train.inputs.dtype) == ((9, 3, 16, 16), np.uint8)
    assert (dataset.class_names, dataset.test.targets.tolist()) == (
        ("ant", "bee", "fly"),
        [0, 1, 2],
    )
    assert bdlrun(*PICTURES, "dataset.size=16", *STILL, "report.enabled=true").metrics["nll"] > 0


@pytest.mark.parametrize(
    ("spoil", "keys", "message"),
    [
        (lambda: None, {"path": "."}, "parts of a dataset"),
        (lambda: None, {"path": "train/ant"}, "outside any subfolder"),
        (lambda: None, {"test_path": "train"}, "folder of the training"),
        (lambda: Path("train/gnat").mkdir(), {}, "gnat has no pictures"),
        (lambda: Path("test/ant").rename("test/Ants"), {"test_path": "test"}, "lacks: 'Ants'"),
        (lambda: Path("train/ant/0.png").write_bytes(b"PNG"), {}, "0.png is damaged"),
    ],
)
def test_a_folder_that_cannot_be_read_is_explained(spoil, keys, message):
    spoil()
    with pytest.raises(UsageError, match=message):
        load_dataset(ImagesSettings(**{"path": "train"} | keys), Path())
