"""The data that each figure shows, read back from its matplotlib axes."""

import jax
import numpy as np
import pytest
from helpers import make_uint8_images
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

import ddpm_jax as ddpm
from ddpm_jax.data.sources import sample_random_subset
from ddpm_jax.figures.grid import GAP
from ddpm_jax.figures.matplotlib_utils import TILE_SIZE

IMAGE, OTHER_IMAGE = make_uint8_images(2, 8, 8)


@pytest.fixture
def plot(cli, monkeypatch):
    """Runs a command, checks that it wrote its figure, and returns the figure's axes."""
    Image.fromarray(IMAGE).save("image.png")
    Image.fromarray(OTHER_IMAGE).save("other.png")
    canvases, draw = [], FigureCanvasAgg.draw
    monkeypatch.setattr(FigureCanvasAgg, "draw", lambda self: canvases.append(self) or draw(self))

    def run_command(*arguments):
        cli(*arguments, "--out", "figure.png")
        pixels = np.asarray(Image.open("figure.png"))
        np.testing.assert_array_equal(pixels, np.asarray(canvases[-1].buffer_rgba())[..., :3])
        assert pixels.shape[1] >= 400 and 0.01 < np.mean(pixels < 250) < 0.9
        return canvases[-1].figure.axes

    return run_command


def get_tiles(axes):
    """Returns a table's greyscale 8×8 images, with shape `[rows, columns, 8, 8, 1]`."""
    grid, pitch = np.pad(axes.images[0].get_array()[..., 0], (0, GAP)), TILE_SIZE + GAP
    tiles = grid.reshape(len(grid) // pitch, pitch, -1, pitch).swapaxes(1, 2)
    return tiles[:, :, : TILE_SIZE : TILE_SIZE // 8, : TILE_SIZE : TILE_SIZE // 8, None].astype(int)


def assert_tiles_match(tiles, expected):
    np.testing.assert_allclose(tiles, ddpm.to_uint8(np.asarray(expected)), atol=1)


def test_noising_figure_shows_closed_form_at_labelled_timesteps(plot, key):
    (axes,) = plot("plot", "noising", "image.png", "--image-size", 8)
    times = [int(label.get_text().removeprefix("t = ")) for label in axes.get_xticklabels()[1:]]
    alpha_bars = np.append(1, np.asarray(ddpm.linear_schedule().alpha_bars)[times])
    alpha_bars = alpha_bars.reshape(-1, 1, 1, 1)
    x_0 = ddpm.to_float(ddpm.read_image("image.png", 8))
    x_t = np.sqrt(alpha_bars) * x_0 + np.sqrt(1 - alpha_bars) * jax.random.normal(key, x_0.shape)
    assert (times[0], times[-1]) == (0, 999)
    assert_tiles_match(get_tiles(axes)[0], x_t[..., :1])


def test_chain_figure_measures_closed_form_coefficients(plot):
    Image.fromarray(make_uint8_images(32, 32, 3)).save("large.png")
    _, signal, noise = plot("plot", "chain", "large.png", "--image-size", 32)
    alpha_bars = np.asarray(ddpm.linear_schedule().alpha_bars)
    for axes, variance in ((signal, alpha_bars), (noise, 1 - alpha_bars)):
        measured, exact = (line.get_ydata() for line in axes.lines)
        np.testing.assert_allclose(exact, np.sqrt(variance), atol=1e-4)
        np.testing.assert_allclose(measured, exact, atol=0.15)


def test_schedules_figure_plots_both_schedules(plot):
    schedules = {"linear": ddpm.linear_schedule(), "cosine": ddpm.cosine_schedule()}
    arrays = ("betas", "alphas", "alpha_bars", "log_snr")
    for axes, array in zip(plot("plot", "schedules"), arrays, strict=True):
        curves = {line.get_label(): line.get_ydata() for line in axes.lines}
        for name, schedule in schedules.items():
            np.testing.assert_array_equal(curves[name], getattr(schedule, array))


def test_gaussian_figure_converges_to_standard_normal(plot):
    errors = []
    for axes in plot("plot", "gaussian", "--schedule", "cosine"):
        z, density = np.array([(bar.get_center()[0], bar.get_height()) for bar in axes.patches]).T
        errors.append(np.abs(density - np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)).max())
    assert errors[0] > 1 and errors[-1] < 0.05


def test_progressive_figure_alternates_x_t_and_x_0(plot, trained, key):
    tiles = get_tiles(*plot("plot", "progressive", trained, "--steps", 3))
    frames = ddpm.sample_frames(ddpm.load(trained), key, 4, steps=3, frames=10)
    assert_tiles_match(tiles[0::2].swapaxes(0, 1), frames.x_t)
    assert_tiles_match(tiles[1::2].swapaxes(0, 1), frames.x_0)


def test_progressive_animation_has_one_frame_per_step(cli, trained):
    cli("plot", "progressive", trained, "--steps", 3, "--out", "a.gif")
    assert Image.open("a.gif").n_frames == 3


def test_latents_figure_shows_each_latent_beside_its_samples(plot, trained, key):
    tiles = get_tiles(*plot("plot", "latents", trained, "--steps", 5))
    _, x_t, samples = ddpm.shared_latents(ddpm.load(trained), key, steps=5)
    assert_tiles_match(tiles[:, 0], x_t)
    assert_tiles_match(tiles[:, 1:], samples)


def test_rate_distortion_figure_accumulates_bound_terms(plot, trained, key):
    rate, distortion = plot("plot", "rate-distortion", trained, "--num", 4)[2].lines[0].get_data()
    images = sample_random_subset(ddpm.load_dataset("digits"), 4, seed=0)[:]
    bound = ddpm.variational_bound(ddpm.load(trained), key, ddpm.to_float(images), 50)
    expected = [np.mean(bound.prior), np.mean(bound.total - bound.decoder)]
    np.testing.assert_allclose(rate[[0, -1]], expected, atol=1e-3)
    rmse = 127.5 * np.sqrt(np.mean(bound.squared_error, axis=0))
    np.testing.assert_allclose(distortion, rmse[::-1], rtol=1e-3)


def test_neighbours_figure_sorts_training_images_by_distance(plot, trained):
    tiles = get_tiles(*plot("plot", "neighbours", trained, "--num", 4, "--steps", 2))
    samples, neighbours = tiles[:, :1], tiles[:, 1:]
    expected = np.sort(((samples - ddpm.load_dataset("digits")[:]) ** 2).sum((2, 3, 4)))[:, :5]
    np.testing.assert_array_equal(((samples - neighbours) ** 2).sum((2, 3, 4)), expected)


def test_loss_figure_plots_logged_losses(plot, trained):
    expected = [(row["step"], row["loss"]) for row in ddpm.read_metrics(trained)]
    np.testing.assert_array_equal(plot("plot", "loss", trained)[0].lines[0].get_xydata(), expected)


def test_interpolation_figure_has_one_row_per_timestep(plot, trained, key):
    flags = ("--t", 2, 20, "--lambdas", 0, 0.5, 1, "--steps", 2)
    tiles = get_tiles(*plot("interpolate", trained, "image.png", "other.png", *flags))
    model, (x_0, other) = (
        ddpm.load(trained),
        ddpm.to_float(np.stack([IMAGE, OTHER_IMAGE])[..., None]),
    )
    for row, t in zip(tiles, (2, 20), strict=True):
        mixtures = ddpm.interpolate(model, key, x_0, other, t, (0, 0.5, 1), steps=2)
        assert_tiles_match(row, [x_0, *mixtures, other])
