"""Masks as people's tools save them, and sources with transparent parts."""

import io

import numpy as np
import pytest
from PIL import Image, ImageChops, ImageFilter

from diptych import Engine, InputError, Request
from diptych.engine.executor.serialization import pack_request, read_inputs, unpack_request
from diptych.utils.colors import on_white
from diptych.utils.masks import read_mask
from support import FAMILIES, levels, small_request
from tiny_pipelines import box_mask, random_image

SOURCE, BOX = random_image(96, 64), (16, 8, 56, 40)
MASK = box_mask(96, 64, BOX)
REST = ImageChops.invert(MASK)


def with_alpha(colors, alpha):
    """An RGBA image, from an image or one color."""
    image = colors.convert("RGBA") if isinstance(colors, Image.Image) else Image.new("RGBA", MASK.size, colors)
    image.putalpha(alpha)
    return image


def saved(image, mode="RGBA"):
    (image.quantize() if mode == "P" else image.convert(mode)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def all_but(box):
    return ImageChops.invert(box_mask(96, 64, box))


def marked(mask, channel=None, image=None):
    pixels, used = read_mask(mask, channel, image)
    return pixels.point([0] * 128 + [255] * 128), used


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(
    ("mask", "channel"),
    [
        pytest.param(with_alpha(MASK, all_but((0, 0, 1, 1))), "luminance", id="a stray pixel in the black"),
        pytest.param(with_alpha(MASK, all_but((24, 16, 25, 17))), "luminance", id="a stray pixel in the white"),
        pytest.param(with_alpha(MASK, box_mask(96, 64, (1, 1, 95, 63))), "luminance", id="a transparent border"),
        pytest.param(with_alpha(MASK, 254), "luminance", id="alpha 254"),
        pytest.param(with_alpha("black", REST), "alpha", id="a hole in black"),
        pytest.param(with_alpha("blue", REST), "alpha", id="a hole in blue"),
        pytest.param(with_alpha(SOURCE, REST), "alpha", id="a hole in a photo"),
    ],
)
def test_a_mask_that_has_one_meaning_needs_no_channel(mask, channel, mode):
    assert marked(saved(mask, mode)) == (MASK, channel)


def test_a_photo_without_its_background_marks_the_background():
    assert marked(with_alpha(SOURCE, MASK)) == (REST, "alpha")


def test_a_hole_in_a_white_drawing_is_known_by_the_drawing():
    drawing = REST.convert("RGB")
    holed = with_alpha(drawing, REST)
    assert marked(holed, image=drawing) == marked(holed, image=holed) == (MASK, "alpha")
    with pytest.raises(InputError, match="Set mask_channel"):
        marked(with_alpha("white", MASK), image=Image.new("RGB", MASK.size, "white"))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("opacity", [255, 100])
@pytest.mark.parametrize("colors", [MASK, "white", "black", "red"], ids=["white over black", "white", "black", "red"])
def test_a_stroke_on_a_transparent_layer_needs_a_channel(colors, opacity, mode):
    layer = saved(with_alpha(colors, MASK.point([0] + [opacity] * 255)), mode)
    with pytest.raises(InputError, match=r"Set mask_channel \(--mask-channel\) to 'alpha' for the transparent part"):
        marked(layer, image=SOURCE)
    assert marked(layer, "opacity") == (MASK, "opacity")
    if opacity == 255:
        assert marked(layer, "alpha") == (REST, "alpha")
    if colors in (MASK, "white"):
        assert marked(layer, "luminance") == (MASK, "luminance")


@pytest.mark.parametrize(
    "mask",
    [
        pytest.param(with_alpha("white", REST), id="a hole in white"),
        pytest.param(with_alpha(MASK, all_but((70, 0, 96, 64))), id="a white part and a hole"),
        pytest.param(with_alpha(MASK, 0), id="nothing visible"),
        pytest.param(with_alpha(Image.merge("RGB", [MASK, MASK, REST]), all_but((0, 0, 1, 1))), id="yellow on blue"),
    ],
)
def test_other_masks_with_two_meanings_are_refused(mask):
    with pytest.raises(InputError, match="Set mask_channel"):
        marked(mask)


def test_a_feathered_mask_is_read_alike_with_alpha_254():
    soft = MASK.filter(ImageFilter.GaussianBlur(12))
    assert read_mask(with_alpha(soft, 254), None) == (soft, "luminance")


@pytest.mark.parametrize("channel", ["alpha", "opacity"])
def test_an_opaque_mask_has_no_alpha_to_read(channel):
    with pytest.raises(InputError, match="has no transparent part; use 'luminance'"):
        marked(MASK.convert("RGBA"), channel)


@pytest.fixture(scope="module")
def z_image(models):
    with Engine(models("z_image"), device="cpu") as engine:
        yield engine


def edit(image, **fields):
    return Request(prompt="a fox", images=[image], seed=1, num_inference_steps=2, strength=0.5, **fields)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("linear_vae")
def test_one_file_as_image_and_mask_starts_from_the_colors_under_its_alpha(family, models):
    holed = saved(with_alpha(SOURCE, REST))
    fields = {"height": None, "width": None, "num_inference_steps": 2, "strength": 0.5}
    with Engine(models(family), device="cpu") as engine:
        result, expected = (
            engine.generate(small_request(family, images=[image], mask=mask, **fields))
            for image, mask in ((holed, holed), (SOURCE, MASK))
        )
    assert levels(result.images[0], expected.images[0]) <= 1
    assert (result.images[0].mode, result.warnings) == ("RGB", expected.warnings)
    assert (result.settings["mask_channel"], expected.settings["mask_channel"]) == ("alpha", "luminance")


def test_transparent_pixels_outside_the_mask_are_kept(z_image):
    cutout = with_alpha(SOURCE, all_but((40, 0, 96, 64)))
    (image,) = z_image.generate(edit(cutout, mask=MASK)).images
    assert np.array_equal(np.asarray(image)[:, 70:], np.asarray(cutout)[:, 70:])
    assert image.getchannel("A") == ImageChops.lighter(cutout.getchannel("A"), MASK)
    assert image.convert("RGB") == z_image.generate(edit(SOURCE, mask=MASK)).images[0]


@pytest.mark.parametrize("mask", [None, MASK], ids=["no mask", "a mask"])
def test_alpha_mode_chooses_white_or_the_colors_under_the_alpha(mask, z_image):
    cutout = with_alpha(SOURCE, all_but((40, 0, 96, 64)))
    for mode, opaque in (("white", on_white(cutout)), ("ignore", SOURCE)):
        result = z_image.generate(edit(cutout, mask=mask, alpha_mode=mode))
        assert result.images == z_image.generate(edit(opaque, mask=mask)).images
        assert result.settings["alpha_mode"] == mode


@pytest.mark.parametrize(
    "fields",
    [
        {"mask": with_alpha(SOURCE, REST)},
        {"mask": with_alpha("red", MASK), "mask_channel": "opacity"},
        {"mask": MASK, "alpha_mode": "white"},
    ],
    ids=["alpha", "opacity", "on white"],
)
def test_a_worker_reads_the_same_mask_and_source(fields, z_image):
    request = edit(saved(with_alpha(SOURCE, all_but((40, 0, 96, 64)))), **fields)
    sent = unpack_request(pack_request(read_inputs(request)))
    here, there = z_image.generate(request), z_image.generate(sent)
    assert here.images[0].tobytes() == there.images[0].tobytes()
    assert here.settings["mask_channel"] == there.settings["mask_channel"]


def test_a_channel_without_a_mask_has_no_effect(z_image):
    assert z_image.generate(edit(SOURCE, mask_channel="alpha")).warnings == [
        "mask_channel has no effect: there is no mask."
    ]
