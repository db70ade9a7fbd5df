import math

import pytest
import torch
from torch import nn
from torch.func import functional_call, vmap

from bdlrun.errors import UsageError
from bdlrun.models import MODEL_KINDS, build_model
from bdlrun.models.cnn_lstm import Lstm
from bdlrun.models.images import same_padding
from bdlrun.models.resnet import FilterResponseNorm, ResidualBlock
from bdlrun.settings import MlpSettings, ModelSettings
from bdlrun.settings.model import ACTIVATIONS

VOCABULARY = 30


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def build(kind, shape, outputs=4, vocabulary_size=None):
    return build_model(ModelSettings(kind=kind), shape, outputs, vocabulary_size)


def randomised(module):
    for parameter in module.double().parameters():
        nn.init.normal_(parameter, std=0.5)
    return module


@pytest.fixture(
    params=[kind for kind in MODEL_KINDS if kind not in ("custom", "torchvision", "transformers")]
)
def small(request):
    """Each architecture with two rows for it. The images have odd, unequal sides."""
    if request.param == "cnn_lstm":
        return build("cnn_lstm", (17,), 4, VOCABULARY), torch.randint(VOCABULARY, (2, 17))
    images = torch.randn(2, 3, 13, 14).contiguous(memory_format=torch.channels_last)
    return build(request.param, (3, 13, 14)), images


@pytest.mark.parametrize(
    ("settings", "shape", "outputs", "vocabulary_size", "count"),
    [
        (ModelSettings(kind="resnet20"), (3, 32, 32), 10, None, 274_042),
        (ModelSettings(kind="alexnet"), (3, 32, 32), 10, None, 1_488_202),
        (ModelSettings(kind="lenet"), (3, 28, 28), 7, None, 61_751),
        (ModelSettings(kind="cnn_lstm"), (100,), 2, 20_000, 2_700_098),
        (MlpSettings(), (8,), 2, None, 552),
        (MlpSettings(hidden=[10, 10, 10]), (1, 28, 28), 10, None, 8180),
        (MlpSettings(hidden=[]), (8,), 1, None, 9),
    ],
)
def test_parameter_counts(settings, shape, outputs, vocabulary_size, count):
    model = build_model(settings, shape, outputs, vocabulary_size)
    assert sum(parameter.numel() for parameter in model.parameters()) == count


def test_a_model_is_its_stages_in_order(small):
    model, inputs = small
    values = inputs
    for stage in model.children():
        values = stage(values)
    assert type(model).forward is nn.Sequential.forward
    assert values.shape == (2, 4)
    assert torch.equal(values, model(inputs))
    assert not list(model.buffers())


def test_rows_are_independent(small):
    model, inputs = small
    torch.testing.assert_close(model(inputs)[:1], model(inputs[:1]))


@pytest.mark.filterwarnings("error:There is a performance drop")
def test_stacked_members_give_the_outputs_and_gradients_of_each(small):
    model, inputs = small
    model.double()
    inputs = inputs.double() if inputs.is_floating_point() else inputs
    stacked = {
        name: torch.stack([torch.randn_like(own) / 10, own.detach()]).requires_grad_()
        for name, own in model.named_parameters()
    }
    outputs = vmap(lambda member: functional_call(model, member, inputs))(stacked)
    expected = model(inputs)
    torch.testing.assert_close(outputs[1], expected)
    (outputs.square().sum() + expected.square().sum()).backward()
    for name, own in model.named_parameters():
        assert own.grad.any(), name
        torch.testing.assert_close(stacked[name].grad[1], own.grad)


def test_compiles_as_one_graph(small):
    model, inputs = small
    torch.compiler.reset()
    compiled = torch.compile(lambda rows: model(rows), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(inputs), model(inputs))


def test_runs_on_the_meta_device(small):
    model, inputs = small
    assert model.to("meta")(inputs.to("meta")).shape == (2, 4)


def test_building_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    build("lenet", (1, 12, 12))
    build("cnn_lstm", (8,), 2, VOCABULARY)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_mlp_is_made_of_stock_layers(activation):
    model = build_model(MlpSettings(hidden=[3], activation=activation), (2,), 1, None)
    flatten, hidden, nonlinearity, output = model
    assert [type(flatten), type(hidden), type(output)] == [nn.Flatten, nn.Linear, nn.Linear]
    function = getattr(nn.functional, "silu" if activation == "swish" else activation)
    options = {"approximate": "tanh"} if activation == "gelu" else {}
    values = torch.linspace(-3, 3, 7)
    torch.testing.assert_close(nonlinearity(values), function(values, **options))


def test_only_the_resnet_asks_for_a_gain():
    assert build("resnet20", (1, 8, 8)).init_gain == math.sqrt(2)
    assert not hasattr(build("alexnet", (1, 8, 8)), "init_gain")


def test_filter_response_norm_follows_its_formula():
    norm = FilterResponseNorm(3)
    assert [values.tolist() for values in norm.parameters()] == [[1] * 3, [0] * 3, [0] * 3]
    # Small enough for epsilon to matter.
    images = 2e-3 * torch.randn(2, 3, 4, 5, dtype=torch.float64)
    outputs = randomised(norm)(images)
    for row in range(2):
        for channel, (gamma, beta, tau) in enumerate(zip(*norm.parameters(), strict=True)):
            x = images[row, channel]
            expected = torch.maximum(gamma * x / (x.square().mean() + 1e-6).sqrt() + beta, tau)
            torch.testing.assert_close(outputs[row, channel], expected)


@pytest.mark.parametrize(
    ("height", "width", "kernel", "stride", "left_right_top_bottom"),
    [(8, 8, 2, 1, (0, 1, 0, 1)), (32, 32, 3, 2, (0, 1, 0, 1)), (7, 8, 3, 2, (0, 1, 1, 1))],
)
def test_same_padding_puts_the_odd_pixel_last(height, width, kernel, stride, left_right_top_bottom):
    assert same_padding(height, width, kernel, stride).padding == left_right_top_bottom


def test_a_striding_block_follows_its_definition():
    block = randomised(ResidualBlock(2, 4, 8, 8))
    images = torch.randn(3, 2, 8, 8, dtype=torch.float64)
    conv2d, swish = nn.functional.conv2d, nn.functional.silu
    # On even sides, "same" with stride 2 centres its windows on the odd pixels.
    first = conv2d(images, *block.conv1.parameters(), padding=1)[..., 1::2, 1::2]
    second = conv2d(swish(block.norm1(first)), *block.conv2.parameters(), padding=1)
    shortcut = conv2d(images[..., ::2, ::2], *block.shortcut.conv.parameters())
    expected = swish(block.norm2(second) + block.shortcut.norm(shortcut))
    torch.testing.assert_close(block(images), expected)


def test_lstm_is_torchs_with_one_added_to_the_forget_gate():
    lstm, stock = randomised(Lstm(3, 5)), nn.LSTM(3, 5, batch_first=True).double()
    assert [name for name, _ in lstm.named_parameters()] == ["weight", "bias"]
    stock.load_state_dict(
        {
            "weight_ih_l0": lstm.weight[:, :3],
            "weight_hh_l0": lstm.weight[:, 3:],
            "bias_ih_l0": lstm.bias,
            "bias_hh_l0": torch.tensor([0.0, 1, 0, 0]).repeat_interleave(5),
        }
    )
    sequences = torch.randn(4, 7, 3, dtype=torch.float64)
    torch.testing.assert_close(lstm(sequences.transpose(1, 2)), stock(sequences)[0][:, -1])


@pytest.mark.parametrize(("kind", "side"), [("lenet", 12), ("alexnet", 4), ("resnet20", 1)])
def test_the_smallest_images_that_fit(kind, side):
    assert build(kind, (1, side, side))(torch.randn(2, 1, side, side)).shape == (2, 4)


@pytest.mark.parametrize(
    ("kind", "shape", "vocabulary_size", "message"),
    [
        ("lenet", (8,), None, r"vectors.* Use model=mlp\."),
        ("lenet", (1, 11, 28), None, "at least 12 x 12"),
        ("alexnet", (1, 3, 3), None, "at least 4 x 4"),
        ("mlp", (100,), 50, "token ids.* Use model=cnn_lstm"),
        ("cnn_lstm", (3, 32, 32), None, "images.* model=resnet20"),
        ("cnn_lstm", (7,), 50, "at least 8 tokens"),
        ("vgg", (3, 32, 32), None, "one of mlp"),
    ],
)
def test_a_model_that_does_not_fit(kind, shape, vocabulary_size, message):
    with pytest.raises(UsageError, match=message):
        build(kind, shape, 2, vocabulary_size)
