"""Trains 4× super-resolution on random patches, and applies it to a whole held-out photo.

It prints the PSNR beside bicubic upscaling, and the error at tile borders relative to elsewhere.
The default photos are Debian's `mate-backgrounds`.
"""

from pathlib import Path

import numpy as np
import tyro
from common import print_table, run_command
from PIL import Image, ImageDraw

import ddpm_jax as ddpm
from ddpm_jax.diffusion.tile_layout import space_tiles

FACTOR, PATCH_SIZE, ENSEMBLE_SIZE, DETAIL_SIZE = 4, 32, 4, 128


def main(
    workdir: Path,
    /,
    photos: Path = Path("/usr/share/backgrounds/mate/nature"),
    held_out: str = "LadyBird",
    size: int = 512,
    steps: int = 500,
    widths: tuple[int, ...] = (16, 32),
    sampling_steps: int = 8,
    tile_sizes: tuple[int, ...] = (PATCH_SIZE,),
) -> None:
    """Resumes the run in `workdir`, and saves comparison.png there."""
    truth = prepare_photos(photos, held_out, size, workdir)
    training = run_command(
        *("train", "--workdir", workdir / "run", "--data.source", workdir / "photos"),
        *("--data.crop", "random", "--data.image-size", PATCH_SIZE),
        *("--data.condition", f"downscale:{FACTOR}", "--data.validation", "none"),
        *("--model.widths", *widths, "--model.blocks", 1, "--model.attention"),
        *("--train.steps", steps, "--train.batch-size", 16),
        *("--train.sample-every", 0, "--train.no-choose-sampler"),
    )
    print(f"Training took {training.seconds:.0f} s.")
    bicubic = np.asarray(Image.open(workdir / "small.png").resize((size, size), Image.BICUBIC))
    images, rows = {"bicubic": bicubic}, [score_image("bicubic", bicubic, truth, PATCH_SIZE)]
    for tile_size in tile_sizes:
        out = workdir / f"tiles_{tile_size}.npy"
        cost = run_command(
            *("sample", workdir / "run", "--condition", workdir / "small.png"),
            *("--samples-per-condition", ENSEMBLE_SIZE, "--tile-size", tile_size),
            *("--sampler", "sde", "--steps", sampling_steps, "--out", out, "--overwrite"),
        )
        ensemble = np.load(out)[0]
        estimates = {"one sample": ensemble[0], f"mean of {ENSEMBLE_SIZE}": ensemble.mean(0)}
        for name, image in estimates.items():
            images[label := f"{name}, tiles of {tile_size}"] = image
            rows.append(score_image(label, image, truth, tile_size))
        rows[-1] |= {"seconds": cost.seconds, "peak MB": cost.peak_megabytes}
    print_table(rows)
    render_comparison(images | {"truth": truth}, truth).save(workdir / "comparison.png")


def prepare_photos(photos: Path, held_out: str, size: int, workdir: Path) -> np.ndarray:
    """Writes the training photos and the downscaled held-out one. Returns its full-size pixels."""
    (workdir / "photos").mkdir(parents=True, exist_ok=True)
    for file in photos.glob("*.jpg"):
        path = workdir / "photos" / f"{file.stem}.png"
        if file.stem != held_out and not path.exists():
            Image.fromarray(ddpm.read_image(file, (size, size * 3 // 2))).save(path)
    truth = ddpm.read_image(photos / f"{held_out}.jpg", size)
    Image.fromarray(truth).resize((size // FACTOR,) * 2, Image.BICUBIC).save(workdir / "small.png")
    return truth


def score_image(name: str, image: np.ndarray, truth: np.ndarray, tile_size: int) -> dict:
    """Bicubic has no tiles, so its border ratio shows what the photo's content contributes."""
    errors, size = np.square(np.float64(image) - truth).mean(-1), len(truth)
    row = {"estimate": name, "PSNR (dB)": f"{10 * np.log10(255**2 / errors.mean()):.2f}"}
    if tile_size >= size:
        return row
    starts = space_tiles(size, tile_size, FACTOR)
    borders = np.concatenate([starts[1:], starts[:-1] + tile_size])
    # The band is one low-resolution pixel wide, because the error varies within such a pixel.
    is_near = (abs(np.arange(size)[:, None] + 0.5 - borders) < FACTOR / 2).any(1)
    is_border = is_near[:, None] | is_near
    ratio = np.sqrt(errors[is_border].mean() / errors[~is_border].mean())
    return row | {"RMSE at borders / elsewhere": f"{ratio:.3f}"}


def render_comparison(images: dict[str, np.ndarray], truth: np.ndarray) -> Image.Image:
    """Shows each whole image above the part of it where bicubic upscaling is worst."""
    count = len(truth) // DETAIL_SIZE
    errors = np.square(np.float64(images["bicubic"]) - truth)
    blocks = errors[: count * DETAIL_SIZE, : count * DETAIL_SIZE]
    worst = blocks.reshape(count, DETAIL_SIZE, count, -1).mean((1, 3)).argmax()
    detail = [slice(i * DETAIL_SIZE, (i + 1) * DETAIL_SIZE) for i in divmod(worst, count)]
    whole = [np.uint8(np.round(image)) for image in images.values()]
    details = [image[*detail].repeat(count, 0).repeat(count, 1) for image in whole]
    figure = Image.fromarray(np.vstack([np.hstack(whole), np.hstack(details)]))
    for column, name in enumerate(images):
        position = (column * len(truth) + 8, 4)
        ImageDraw.Draw(figure).text(position, name, font_size=24, stroke_width=2, stroke_fill=0)
    return figure


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
