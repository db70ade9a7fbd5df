import numpy as np
import pytest

from bdlrun.methods.mcmc.gibbs.blocks import make_blocks
from bdlrun.settings import MlpSettings
from tests.problems import make_problem, random_dataset, small_problem


def test_the_papers_network_has_the_papers_blocks():
    problem = make_problem(random_dataset((784,), classes=10), MlpSettings(hidden=[10, 10, 10]))
    blocks = make_blocks(problem.network, "finer_nodes", 10)
    assert (problem.size, blocks.per_layer.tolist()) == (8180, [780, 10, 10, 10])
    assert np.diff(blocks.bounds)[:78].tolist() == [11] * 5 + [10] * 73
    assert blocks.order[:785].tolist() == [*range(784), 7840]  # a unit's weights, then its bias


@pytest.mark.parametrize("kind", ["mlp", "lenet", "resnet20", "cnn_lstm"])
@pytest.mark.parametrize("blocking", ["finer_nodes", "nodes", "layers", "all"])
def test_every_parameter_is_in_exactly_one_block(kind, blocking):
    network = small_problem(kind).network
    blocks = make_blocks(network, blocking, 10)
    assert np.array_equal(np.sort(blocks.order), np.arange(network.size))
    assert blocks.bounds[-1] == network.size
    assert np.diff(blocks.bounds).min() > 0


@pytest.mark.parametrize(
    ("kind", "layer", "nodes", "size"),
    [
        ("lenet", "conv2", 16, 6 * 25 + 1),
        ("resnet20", "norm", 16, 3),
        ("cnn_lstm", "embedding", 30, 128),
        ("cnn_lstm", "lstm", 4 * 128, 64 + 128 + 1),
    ],
)
def test_a_node_is_a_filter_a_channel_a_word_or_a_gate_unit(kind, layer, nodes, size):
    blocks = make_blocks(small_problem(kind).network, "nodes", 10)
    sizes = np.diff(blocks.bounds)[blocks.layer == blocks.layer_names.index(layer)]
    assert sizes.tolist() == [size] * nodes
