"""Image files are decoded as their tags specify."""

import io
import itertools
import struct
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import GifImagePlugin, Image, ImageCms

import ddpm_jax as ddpm
from ddpm_jax.data import decode_cache, encoded_files, page_reader
from ddpm_jax.data.config import DataConfig
from ddpm_jax.data.image_io import list_pages
from ddpm_jax.data.resizing import downscale_bicubic, resize_image
from ddpm_jax.data.spec import DataSpec

DISPLAY_P3 = imagecodecs.cms_profile("displayp3")
P3_COLOR, P3_COLOR_IN_SRGB = (200, 100, 50), (215, 93, 31)


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path / "data")


def make_random_array(shape, dtype=np.uint16, high=4000):
    return np.random.default_rng(0).integers(0, high, shape).astype(dtype)


def make_uniform_image(pixel, dtype=np.uint8, size=(8, 8)):
    return np.full((*size, len(pixel)), pixel, dtype).squeeze()


def decode_directory(is_paired=False, **settings):
    """Returns `decode_files` of the files in the working directory."""
    names = sorted(path.name for path in Path().iterdir())
    files = page_reader.EncodedFiles(
        names, lambda index: partial(open, names[index], "rb"), [], Path.cwd(), "version"
    )
    spec = replace(DataSpec.from_config(DataConfig(**settings)), is_paired=is_paired)
    return encoded_files.decode_files(files, spec)


def read_stored_values(**settings):
    dataset = decode_directory(**settings)[0]
    return dataset.read(np.arange(len(dataset)))


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize(
    ("pixel", "photometric", "extrasamples", "expected"),
    [
        ((0.2,), "miniswhite", None, (0.8, 0.8, 0.8)),
        ((0, 1, 0.6, 0.2), "separated", None, (0.8, 0, 0.32)),
        ((0, 1, 1, 0, 0.6), "separated", [2], (1, 0.4, 0.4)),
        ((0.4, 0, 0, 0.6), "rgb", [1], (0.8, 0.4, 0.4)),
        ((0.4, 0, 0, 0.6), "rgb", [2], (0.64, 0.4, 0.4)),
        ((0.4, 0.6), "minisblack", [1], (0.8, 0.8, 0.8)),
        ((0.437, 0.367, 0.759), "ycbcr", None, (0.8, 0.298, 0.2)),
    ],
)
def test_tiff_follows_photometric_tags(pixel, photometric, extrasamples, expected, dtype, planar):
    white_level = 1 if dtype == np.float32 else np.iinfo(dtype).max
    samples = make_uniform_image(np.multiply(pixel, white_level) + 0.5 * (white_level > 1), dtype)
    options = {"photometric": photometric, "extrasamples": extrasamples}
    if len(pixel) > 1:
        options["planarconfig"] = "separate" if planar else "contig"
        samples = np.moveaxis(samples, -1, 0) if planar else samples
    tifffile.imwrite("a.tif", samples, **options)
    np.testing.assert_allclose(
        read_stored_values(channels=3)[0, 0, 0] / white_level, expected, atol=0.01
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("photometric", ["cielab", "icclab"])
def test_lab_tiff_is_converted_to_srgb(photometric, dtype):
    level_count = np.iinfo(dtype).max + 1
    chroma = (np.array([-40, 30]) + 128 * (photometric == "icclab")) % 256 * level_count // 256
    samples = make_uniform_image((0.6 * (level_count - 1), *chroma), dtype)
    tifffile.imwrite("a.tif", samples, photometric=photometric)
    np.testing.assert_allclose(ddpm.read_image("a.tif")[0, 0], (74, 163, 90), atol=2)


def test_jpeg_compressed_ycbcr_tiff_is_converted_once():
    tifffile.imwrite("a.tif", make_uniform_image(P3_COLOR, size=(16, 16)), compression="jpeg")
    np.testing.assert_allclose(ddpm.read_image("a.tif")[0, 0], P3_COLOR, atol=2)


def test_subsampled_ycbcr_tiff_is_decoded():
    blocks = np.tile(np.uint8([76, 76, 76, 76, 85, 255]), 32).reshape(8, 8, 3)
    tifffile.imwrite("a.tif", blocks, photometric="ycbcr", compression="zlib")
    with tifffile.TiffFile("a.tif", mode="r+") as file:
        file.pages.first.tags["YCbCrSubSampling"].overwrite((2, 2))
    np.testing.assert_allclose(ddpm.read_image("a.tif"), make_uniform_image((255, 0, 0)), atol=2)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"])
def test_8_bit_tiff_matches_pillow(mode):
    bands = make_random_array((8, 8, 3 if mode == "P" else 4), np.uint8, 256)
    Image.fromarray(bands).convert(mode).save("a.tif")
    with Image.open("a.tif") as image:
        background = Image.new("RGBA", image.size, "white")
        expected = Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")
    np.testing.assert_array_equal(ddpm.read_image("a.tif"), expected)


def test_16_bit_palette_tiff_is_converted_to_rgb():
    colormap = np.zeros((3, 2**16), np.uint16)
    colormap[:, 300] = 65535, 1000, 0
    tifffile.imwrite("a.tif", make_uniform_image((300,), np.uint16), colormap=colormap)
    assert read_stored_values()[0, 0, 0].tolist() == [65535, 1000, 0]


def test_float_miniswhite_without_known_range_is_rejected():
    tifffile.imwrite("a.tif", make_random_array((8, 8), np.float32), photometric="miniswhite")
    with pytest.raises(ddpm.UserError, match=r"a\.tif.*MinIsWhite"):
        decode_directory()


def test_declared_bit_depth_sets_white_level():
    tifffile.imwrite("a.tif", make_random_array((8, 8), high=200), bitspersample=12)
    assert decode_directory()[0].units.range == (0, 4095)


def test_read_image_scales_by_declared_bit_depth():
    tifffile.imwrite("a.tif", make_uniform_image((819,), np.uint16), bitspersample=12)
    assert ddpm.read_image("a.tif").max() == 51


def test_mixed_bit_depths_share_one_scale():
    for bits in (4, 8, 12, 16):
        samples = make_uniform_image(((2**bits - 1) // 5,), np.uint8 if bits <= 8 else np.uint16)
        tifffile.imwrite(f"{bits}.tif", samples, bitspersample=bits)
    assert np.unique(read_stored_values()).tolist() == [65535 // 5]


def test_pixels_mixed_with_floats_are_rejected():
    tifffile.imwrite("a.tif", make_random_array((8, 8)))
    tifffile.imwrite("b.tif", make_random_array((8, 8), np.float32))
    with pytest.raises(ddpm.UserError, match="mixes float32 and uint16"):
        decode_directory()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_undeclared_fourth_band_is_read_as_channel(dtype):
    bands = make_random_array((8, 8, 4), dtype, 256)
    tifffile.imwrite("a.tif", bands, photometric="rgb", extrasamples=[0])
    np.testing.assert_array_equal(read_stored_values()[0], bands)


def test_alpha_after_fourth_band_is_composited():
    samples = make_uniform_image((0, 0, 0, 255, 51))
    tifffile.imwrite("a.tif", samples, photometric="rgb", extrasamples=[0, 2])
    assert read_stored_values()[0, 0, 0].tolist() == [204, 204, 204, 255]


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_measurements_are_not_composited(dtype):
    tifffile.imwrite(
        "a.tif", make_random_array((8, 8, 4), dtype), photometric="rgb", extrasamples=[2]
    )
    with pytest.raises(ddpm.UserError, match=r"a\.tif.*no known white level"):
        decode_directory(channels=3)


def test_undeclared_fourth_band_is_not_dropped_for_three_channels():
    tifffile.imwrite("a.tif", make_random_array((8, 8, 4)), photometric="rgb", extrasamples=[0])
    with pytest.raises(ddpm.UserError, match=r"a\.tif.*4 channels, not 3"):
        decode_directory(channels=3)


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("TZCYX", {"imagej": True}),
        ("TZCYX", {"imagej": True, "compression": "zlib"}),
        ("TZCYX", {"imagej": True, "truncate": True, "byteorder": ">"}),
        ("TCZYX", {"ome": True}),
        ("CTZYX", {"ome": True, "compression": "zlib"}),
        ("TZCYX", {}),
        ("TZYXC", {}),
        ("TZYXC", {"planarconfig": "contig"}),
        ("TCZYX", {"volumetric": True, "tile": (16, 16)}),
    ],
)
def test_non_channel_tiff_axes_index_examples(axes, options):
    stack = make_random_array((3, 5, 6, 8, 2))
    stored = stack.transpose(["TZYXC".index(axis) for axis in axes])
    tifffile.imwrite("a.tif", stored, photometric="minisblack", metadata={"axes": axes}, **options)
    np.testing.assert_array_equal(read_stored_values(), stack.reshape(15, 6, 8, 2))


def test_truncated_imagej_file_is_rejected():
    tifffile.imwrite("a.tif", make_random_array((9, 8, 8)), imagej=True, truncate=True)
    Path("a.tif").write_bytes(Path("a.tif").read_bytes()[:-200])
    with pytest.raises(ddpm.UserError, match=r"a\.tif.*9 images"):
        decode_directory()


def test_every_ome_series_is_read_at_full_resolution():
    stack = make_random_array((2, 2, 16, 16))
    with tifffile.TiffWriter("a.tif", ome=True) as writer:
        for image in stack:
            writer.write(image, subifds=1, metadata={"axes": "CYX"})
            writer.write(image[:, ::2, ::2], subfiletype=1)
        writer.write(stack[0, 0, :4, :4], metadata={"Name": "Thumbnail"})
    np.testing.assert_array_equal(read_stored_values(), np.moveaxis(stack, 1, -1))


def write_multifile_ome(stack, split_axis):
    """Writes each of two planes to its own file. Both files describe the whole series."""
    sizes = {"C": 1, "Z": 1, "T": 1, split_axis: 2}
    attributes = " ".join(f'Size{axis}="{size}"' for axis, size in sizes.items())
    planes = "".join(
        f'<TiffData First{split_axis}="{i}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="{i}.ome.tif">urn:uuid:{i}</UUID></TiffData>'
        for i in range(2)
    )
    for index, plane in enumerate(stack):
        description = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{index}"><Image><Pixels Type="uint16" '
            f'DimensionOrder="XYCZT" SizeX="8" SizeY="8" {attributes}>{planes}'
            "</Pixels></Image></OME>"
        )
        tifffile.imwrite(f"{index}.ome.tif", plane, description=description, metadata=None)


def test_multifile_ome_planes_are_read_once():
    stack = make_random_array((2, 8, 8))
    write_multifile_ome(stack, "T")
    np.testing.assert_array_equal(read_stored_values(channels=1)[..., 0], stack)


def test_ome_channels_in_separate_files_are_rejected():
    write_multifile_ome(make_random_array((2, 8, 8)), "C")
    with pytest.raises(ddpm.UserError, match="channels are missing or in other files"):
        decode_directory()


def test_overviews_and_masks_are_not_examples():
    image = make_random_array((16, 16))
    with tifffile.TiffWriter("a.tif") as writer:
        writer.write(image, metadata=None)
        writer.write(image > 0, subfiletype=4, photometric="mask", metadata=None)
        writer.write(image[::2, ::2], subfiletype=1, metadata=None)
    np.testing.assert_array_equal(read_stored_values(channels=1)[..., 0], [image])


def test_untagged_half_size_page_is_read():
    with tifffile.TiffWriter("a.tif") as writer:
        for side in (16, 8):
            writer.write(make_random_array((side, side)), metadata=None)
    assert decode_directory(image_size=8)[0].source_sizes.tolist() == [[16, 16], [8, 8]]


@pytest.mark.parametrize(
    ("dtype", "no_data"), [("i2", "-9999"), ("u2", "0"), ("f4", "-3.40282e+38")]
)
def test_no_data_value_is_nan(dtype, no_data):
    field = make_random_array((8, 8), dtype) + 1
    field[0, 0] = np.finfo(dtype).min if dtype == "f4" else int(no_data)
    tifffile.imwrite("a.tif", field, extratags=[(42113, "s", 0, no_data)])
    expected = field.astype(np.float32)
    expected[0, 0] = np.nan
    np.testing.assert_array_equal(decode_directory()[0].values([0]), expected[None, ..., None])


@pytest.mark.parametrize(("dtype", "no_data"), [("i2", "-9999"), ("u1", "0")])
def test_no_data_value_without_effect_on_scale_is_accepted(dtype, no_data):
    field = np.arange(64, dtype=dtype).reshape(8, 8)
    tifffile.imwrite("a.tif", field, extratags=[(42113, "s", 0, no_data)])
    np.testing.assert_array_equal(read_stored_values(channels=1)[0, ..., 0], field)


@pytest.mark.parametrize("image_size", [None, 4])
@pytest.mark.parametrize("write", [partial(tifffile.imwrite, "a.tif"), partial(np.save, "a.npy")])
@pytest.mark.parametrize(
    ("dtype", "offset"), [("f8", 1.7e9 + 0.25), ("i4", 1_700_000_001), ("i8", 10**15), ("i2", -900)]
)
def test_wide_and_signed_dtypes_keep_their_values(dtype, offset, write, image_size):
    field = np.full((32, 32), offset, dtype)
    field[:, 16:] += 1
    write(field)
    actual = read_stored_values(image_size=image_size)
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual[0, 0, [0, -1], 0] - offset, [0, 1], atol=0.02)


def test_bicubic_downscaling_preserves_float64_precision():
    field = np.full((8, 8, 1), 1.7e9 + 0.25)
    np.testing.assert_array_equal(downscale_bicubic(field, (4, 4, 1)), field[:4, :4])


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "RGB"), ("a.png", "P"), ("a.png", "RGBA"), ("a.jpg", "RGB"), ("a.tif", "RGB")],
)
def test_icc_profile_is_converted_to_srgb(name, mode):
    image = Image.new("RGB", (8, 8), P3_COLOR).convert(mode, palette=Image.Palette.ADAPTIVE)
    image.save(name, icc_profile=DISPLAY_P3)
    np.testing.assert_allclose(ddpm.read_image(name)[0, 0], P3_COLOR_IN_SRGB, atol=3)


def test_icc_conversion_keeps_transparency():
    Image.new("RGBA", (8, 8), (*P3_COLOR, 0)).save("a.png", icc_profile=DISPLAY_P3)
    assert ddpm.read_image("a.png").min() == 255


@pytest.mark.parametrize("bits", [12, 16])
def test_high_depth_icc_profile_is_converted_to_srgb(bits):
    samples = make_uniform_image(np.multiply(P3_COLOR, (2**bits - 1) / 255), np.uint16)
    tifffile.imwrite("a.tif", samples, bitspersample=bits, iccprofile=DISPLAY_P3)
    np.testing.assert_allclose(ddpm.read_image("a.tif")[0, 0], P3_COLOR_IN_SRGB, atol=2)


def make_cmyk_profile():
    """Returns an ICC v2 printer profile that maps magenta to the grey L* = 50."""
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int).ravel()))
    curve = bytes(range(256))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity
    lab = np.full((2, 2, 2, 2, 3), (255, 128, 128), np.uint8)
    lab[0, 1, 0, 0, 0], lab[..., 1, 0] = 128, 0
    table += curve * 4 + lab.tobytes() + curve * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("name", ["8.jpg", "8.tif", "16.tif"])
def test_cmyk_profile_is_converted_to_srgb(name):
    if name == "16.tif":
        samples = make_uniform_image((0, 65535, 0, 0), np.uint16)
        tifffile.imwrite(name, samples, photometric="separated", iccprofile=make_cmyk_profile())
    else:
        Image.new("CMYK", (8, 8), (0, 255, 0, 0)).save(name, icc_profile=make_cmyk_profile())
    np.testing.assert_allclose(ddpm.read_image(name), 119, atol=2)


@pytest.mark.parametrize(
    ("channels", "profile"),
    [
        (3, ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()),
        (3, b"invalid"),
        (1, imagecodecs.cms_profile("gray", gamma=1.0)),
        (1, DISPLAY_P3),
    ],
    ids=["srgb", "invalid", "grey", "mismatched"],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_srgb_grey_and_invalid_profiles_keep_exact_values(channels, profile, dtype):
    samples = make_random_array((8, 8, channels), dtype, np.iinfo(dtype).max)
    if dtype == np.uint8:
        Image.fromarray(samples.squeeze()).save("a.png", icc_profile=profile)
    else:
        tifffile.imwrite("a.tif", samples.squeeze(), iccprofile=profile)
    np.testing.assert_array_equal(read_stored_values(channels=channels)[0], samples)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("suffix", ["heic", "avif"])
def test_10_bit_file_keeps_depth_and_white_level(suffix, channels):
    ramp = np.broadcast_to(np.arange(100, 166, dtype=np.uint16)[:, None], (64, 66, channels)).copy()
    if suffix == "heic":
        mode = "RGB;16" if channels == 3 else "I;16"
        pillow_heif.from_bytes(mode, (66, 64), (ramp << 6).tobytes()).save("a.heic", quality=-1)
    else:
        Path("a.avif").write_bytes(imagecodecs.avif_encode(ramp.squeeze(), bitspersample=10))
    dataset = decode_directory(channels=channels)[0]
    assert dataset.units.range == (0, 1023)
    np.testing.assert_allclose(dataset.values([0])[0], ramp, atol=1)


def make_frames(count):
    return [Image.new("RGB", (16, 16), (index * 3 % 256, 0, 0)) for index in range(count)]


@pytest.mark.parametrize("suffix", ["gif", "webp", "png", "avif", "heic"])
def test_every_animation_frame_is_read(suffix):
    pillow_heif.register_heif_opener()
    first, *others = make_frames(80)[::16]
    first.save(f"a.{suffix}", save_all=True, append_images=others, lossless=True, quality=100)
    np.testing.assert_allclose(read_stored_values()[:, 0, 0, 0], np.arange(5) * 48, atol=2)


def test_16_bit_apng_frames_keep_their_depth():
    frames = make_random_array((3, 8, 8, 3), high=65536)
    Path("a.png").write_bytes(imagecodecs.apng_encode(frames))
    np.testing.assert_array_equal(read_stored_values(), frames)


def test_second_mpo_image_is_skipped():
    first, second = make_frames(2)
    first.save("a.jpg", "MPO", save_all=True, append_images=[second])
    assert len(read_stored_values()) == 1


def test_read_image_returns_primary_heic_image():
    pillow_heif.register_heif_opener()
    first, second = make_frames(80)[::79]
    first.save("a.heic", save_all=True, append_images=[second], primary_index=1, thumbnails=[8])
    assert ddpm.read_image("a.heic")[0, 0, 0] > 200


def test_truncated_animation_frame_is_reported():
    frames = [Image.fromarray(frame) for frame in make_random_array((6, 32, 32, 3), np.uint8, 256)]
    frames[0].save("a.png", save_all=True, append_images=frames[1:])
    Path("a.png").write_bytes(Path("a.png").read_bytes()[:-1000])
    with pytest.raises(ddpm.UserError, match=r"a\.png#5 cannot be read"):
        decode_directory()


def count_calls(monkeypatch, owner, name):
    counter, method = itertools.count(), getattr(owner, name)

    def call_method(*args, **kwargs):
        next(counter)
        return method(*args, **kwargs)

    monkeypatch.setattr(owner, name, call_method)
    return counter


def test_tiff_stack_is_not_parsed_per_page(monkeypatch):
    tifffile.imwrite("a.tif", make_random_array((100, 8, 8)))
    counter = count_calls(monkeypatch, tifffile.TiffFile, "__init__")
    assert len(read_stored_values()) == 100
    assert next(counter) <= 2


def test_zipped_tiff_stack_is_not_decompressed_per_page(monkeypatch):
    stack = make_random_array((100, 8, 8))
    tifffile.imwrite("a.tif", stack)
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("a.tif")
    counter = count_calls(monkeypatch, zipfile.ZipExtFile, "seek")
    np.testing.assert_array_equal(
        ddpm.load_dataset("a.zip", channels=1).values([99])[0, ..., 0], stack[99]
    )
    assert next(counter) < 20


def test_animation_is_decoded_in_linear_time(monkeypatch):
    first, *others = make_frames(60)
    first.save("a.gif", save_all=True, append_images=others)
    counter = count_calls(monkeypatch, GifImagePlugin.GifImageFile, "load_end")
    assert len(read_stored_values()) == 60
    assert next(counter) < 2 * 60


@pytest.mark.parametrize("suffix", ["tif", "gif"])
def test_uncached_pages_are_read_in_any_order(suffix, monkeypatch):
    monkeypatch.setattr(decode_cache, "IN_MEMORY_BYTES", 0)
    monkeypatch.setenv("DDPM_JAX_CACHE_GB", "0")
    first, *others = make_frames(6)
    first.save(f"a.{suffix}", save_all=True, append_images=others)
    assert decode_directory()[0][[5, 0, 3, 3]][:, 0, 0, 0].tolist() == [15, 0, 9, 9]


def test_cache_of_another_decoder_version_is_not_reused(monkeypatch):
    tifffile.imwrite("a.tif", make_uniform_image((9,)))
    decode_directory()
    tifffile.imwrite("a.tif", make_uniform_image((7,), size=(8, 16)))
    monkeypatch.setattr(page_reader, "DECODER_VERSION", page_reader.DECODER_VERSION + 1)
    assert decode_directory()[0].source_sizes.tolist() == [[8, 16]]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif", "heic"])
def test_source_size_follows_exif_orientation(suffix):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (48, 32)).save(f"a.{suffix}", exif=exif.tobytes())
    assert decode_directory(image_size=8)[0].source_sizes.tolist() == [[48, 32]]


def test_source_size_of_npy_follows_layout():
    np.save("a.npy", make_random_array((3, 12, 20)))
    assert decode_directory(image_size=8)[0].source_sizes.tolist() == [[12, 20]]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int64, np.float32])
def test_nearest_neighbour_resize_samples_centre_crop(dtype):
    class_map = make_random_array((12, 18, 1), dtype, 200)
    actual = resize_image(class_map, (4, 4, 1), nearest=True)
    np.testing.assert_array_equal(actual, class_map[1::3, 4:15:3], strict=True)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_paired_palette_image_is_read_as_class_ids(suffix):
    class_map = make_random_array((3, 3), np.uint8, 3).repeat(4, 0).repeat(4, 1)
    image = Image.fromarray(class_map)
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    image.save(f"a.{suffix}")
    read_stored_values(image_size=4, channels=1)  # Fills the cache with luminance.
    actual = read_stored_values(image_size=4, channels=1, is_paired=True)
    np.testing.assert_array_equal(actual[0, ..., 0], class_map[1::3, 1::3])


def test_class_maps_of_mixed_depths_keep_their_ids():
    square = np.pad(np.ones((4, 4), np.uint8), 2)
    Image.fromarray(3 * square).save("a.png")
    Image.fromarray(np.uint16(300) * square).save("b.png")
    assert read_stored_values()[:, 4, 4, 0].tolist() == [3, 300]


def test_class_map_ignores_icc_profile():
    class_map = np.pad(np.full((4, 4), 5, np.uint8), 2)
    linear = imagecodecs.cms_profile("linearrgb")
    Image.fromarray(class_map).convert("RGB").save("a.png", icc_profile=linear)
    np.testing.assert_array_equal(read_stored_values()[0, ..., 0], class_map)


@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
@pytest.mark.parametrize("mode", ["P", "L"])
def test_page_reports_palette(mode, file_format):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), "red").convert(mode).save(file, file_format)
    assert list_pages(file)[0].is_palette == (mode == "P")
