import warnings
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from scipy.stats import binomtest

from bdlrun.reporting.figures import (
    anchors,
    calibration,
    canvas,
    chains,
    curves,
    images,
    regression,
)
from bdlrun.reporting.figures.names import fitted

AWKWARD_NAMES = ["<script>", "$x_1$", "=1+1", r"\alpha $", "a & b", "猫", "बिल्ली", "_first"]


def texts(figure):
    svg = ElementTree.fromstring(canvas.to_svg(figure))
    return ["".join(node.itertext()) for node in svg.iterfind(".//{*}text")]


def line(axes, label):
    return next(drawn for drawn in axes.lines if drawn.get_label() == label)


def cards(names, probs, labels=None):
    return images.image_cards(np.ones((len(probs), 1, 4, 4)), np.array(probs), labels, names)


def test_class_names_stay_text_and_raise_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        drawn = texts(cards(AWKWARD_NAMES, np.eye(len(AWKWARD_NAMES))))
    assert set(AWKWARD_NAMES) <= set(drawn)


def test_control_characters_leave_the_svg_readable():
    assert "a\ufffdb c" in texts(cards(["a\x07b\nc", "d"], [[0.6, 0.4]]))


def test_long_names_keep_both_ends_and_stay_apart():
    first, second = (fitted(f"start {'x' * 300} end {n}", 12) for n in (1, 2))
    assert (first[:5], first[-5:], second[-5:]) == ("start", "end 1", "end 2")


@pytest.mark.parametrize("letter", "iWЖ")
def test_a_long_name_does_not_run_into_its_probability(letter):
    figure = cards([letter * 200, "b"], [[0.999, 0.001]])
    figure.draw_without_rendering()
    name, probability = (text.get_window_extent() for text in figure.axes[0].texts[:2])
    assert probability.x0 - 0.3 * name.width < name.x1 < probability.x0


def test_cards_give_the_top_two_classes_and_the_truth_and_never_round_to_certainty():
    drawn = texts(cards(["a", "b", "c"], [[0.1, 0.3, 0.6], [0.999, 0.001, 0]], np.array([0, 0])))
    assert drawn[:5] == ["c", "0.60", "b", "0.30", "✗ true: a"]
    assert drawn[5:] == ["a", ">0.99", "b", "<0.01", "✓ true: a"]


def test_colour_images_keep_their_channels_and_orientation():
    image = np.random.default_rng(0).integers(200, size=(1, 3, 4, 6), dtype=np.uint8)
    figure = images.image_cards(image, np.array([[0.6, 0.4]]), None, ["a", "b"])
    shown = figure.axes[0].images[0].get_array()
    np.testing.assert_allclose(shown, image[0].transpose(1, 2, 0) / 255)


def test_reliability_has_each_bins_accuracy_interval_and_rows():
    probs = np.array([[0.6, 0.4]] * 4 + [[0.1, 0.9]] * 10)
    labels = np.array([0, 1, 1, 1] + [1] * 9 + [0])
    diagram, counts = calibration.reliability_diagram(probs, labels, 10).axes
    np.testing.assert_allclose(line(diagram, "this run").get_xydata(), [[0.6, 0.25], [0.9, 0.9]])
    intervals = [segment[:, 1] for segment in diagram.collections[0].get_segments()]
    exact = [binomtest(hits, rows).proportion_ci() for hits, rows in ((1, 4), (9, 10))]
    np.testing.assert_allclose(intervals, exact, atol=1e-9)
    bars = [(bar.get_center()[0], bar.get_height()) for bar in counts.patches]
    np.testing.assert_allclose(bars, [(0.55, 4), (0.85, 10)])


@pytest.mark.parametrize(("spread", "covered"), [(1, 0.9), (0.5, 0.59)])
def test_coverage_shows_intervals_that_are_too_narrow(spread, covered):
    rng = np.random.default_rng(0)
    figure = calibration.coverage_diagram(rng.normal(0, spread, (3000, 500)), rng.normal(size=3000))
    intervals, shares = line(figure.axes[0], "this run").get_data()
    assert np.interp(0.9, intervals, shares) == pytest.approx(covered, abs=0.03)


def test_targets_outside_their_interval_are_set_apart():
    targets, mean = np.array([0.0, 5, -4]), np.array([0.5, 1, 2])
    figure = regression.predictions_against_targets(targets, mean, (mean - 1, mean + 1), "$x_1$")
    points = {
        marks.get_label(): marks.get_offsets().tolist() for marks in figure.axes[0].collections
    }
    assert points["target inside interval"] == [[0, 0.5]]
    assert points["target outside interval"] == [[5, 1], [-4, 2]]
    assert "true $x_1$" in texts(figure)


def test_a_distance_axis_starts_at_zero_and_holds_the_floor():
    figure = curves.score_curve(
        np.array([1.0, 1000]), np.array([0.2, 0.1]), "seconds", "W1", ("floor", 0.5), from_zero=True
    )
    low, high = figure.axes[0].get_ylim()
    assert low == 0 < 0.5 < high
    assert {"seconds (log scale)", "1,000", "floor"} <= set(texts(figure))


def test_a_tiny_change_is_not_stretched_over_the_axis():
    scores = np.array([0.9, 0.9001])
    figure = curves.score_curve(np.array([1, 2]), scores, "length", "accuracy", least_range=0.02)
    assert np.ptp(figure.axes[0].get_ylim()) >= 0.02


def test_each_layer_has_its_rate():
    figure = chains.acceptance_by_layer(["$a$", "b"], np.array([0.25, 0.5]))
    assert [bar.get_width() for bar in figure.axes[0].patches] == [0.25, 0.5]
    assert {"$a$", "25.0%", "50.0%"} <= set(texts(figure))


def test_a_hundred_chains_are_all_drawn_in_a_small_file():
    values = np.random.default_rng(0).normal(size=(100, 300))
    figure = chains.traces({c: (np.arange(300), row) for c, row in enumerate(values)}, "fit")
    assert (len(figure.axes[0].lines), figure.legends) == (100, [])
    assert len(canvas.to_svg(figure)) < 1_000_000


def test_the_anchors_histogram_is_a_density_like_the_priors():
    spread = anchors.anchor_walks(np.random.default_rng(0).normal(0, 2, (50, 3)), 2).axes[1]
    assert sum(bar.get_width() * bar.get_height() for bar in spread.patches) == pytest.approx(1)
    assert line(spread, "prior density").get_xdata().max() == pytest.approx(0.19947, abs=1e-5)


def test_a_users_matplotlibrc_neither_changes_a_figure_nor_is_changed():
    def draw():
        return canvas.to_svg(curves.score_curve(np.ones(1), np.ones(1), "seconds", "NLL"))

    plain = draw()
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        before = dict(matplotlib.rcParams)
        assert draw() == plain
        assert dict(matplotlib.rcParams) == before
