"""Image to image, inpainting and the sampling fields, against diffusers where it has them."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image, ImageChops, ImageFilter

from diptych import Engine, InputError, Progress, Request
from support import FAMILIES, FINAL_LATENTS, difference, levels, skip_vae_decoding, small_request
from tiny_pipelines import box_mask, random_image

SOURCE, BOX = random_image(96, 64), (16, 8, 56, 40)
MASK = box_mask(96, 64, BOX)
COMMON = {"prompt": "a fox", "num_inference_steps": 5, "guidance_scale": 0.0}
SIZE = {"height": 64, "width": 96}


@pytest.fixture(scope="module")
def z_image(models):
    with Engine(models("z_image"), device="cpu") as engine:
        yield lambda **fields: engine.generate(Request(seed=1, **COMMON | fields))


@pytest.fixture(scope="module")
def reference(pipelines):
    """`reference(kind, **arguments)` returns the image of diffusers' `ZImage{kind}Pipeline`."""

    def run(kind, **arguments):
        pipeline = getattr(diffusers, f"ZImage{kind}Pipeline")(**pipelines("z_image")[1].components)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline(**COMMON | SIZE | arguments, generator=torch.Generator().manual_seed(1)).images[0]

    return run


def changed_outside(image, source, mask):
    """Return whether any pixel further than 16 from the mask differs from the source's."""
    far = np.asarray(mask.filter(ImageFilter.MaxFilter(23))) == 0  # 11 along each axis, and so 16 along a diagonal
    return bool((np.asarray(image) != np.asarray(source))[far].any())


@pytest.mark.parametrize(
    "fields",
    [{}, {"strength": 0.3}, {"strength": 1.0, "guidance_scale": 3.0}, {"strength": 0.5, "height": 32, "width": 80}],
    ids=str,
)
def test_image_to_image_matches_diffusers(fields, z_image, reference):
    result = z_image(images=[SOURCE], **fields)
    resized = SOURCE.resize(result.images[0].size, Image.Resampling.LANCZOS)  # diffusers fails at any other size
    assert levels(result.images[0], reference("Img2Img", image=resized, **fields)) <= 1
    assert result.settings["strength"] == fields.get("strength", 0.6)
    assert ["is stretched" in warning for warning in result.warnings] == [True] * ("height" in fields)


@pytest.mark.parametrize("fields", [{}, {"strength": 0.7, "guidance_scale": 2.0}], ids=str)
def test_inpainting_matches_diffusers_inside_the_mask(fields, z_image, reference):
    (image,) = z_image(images=[SOURCE], mask=MASK, **fields).images
    assert levels(image.crop(BOX), reference("Inpaint", image=SOURCE, mask_image=MASK, **fields).crop(BOX)) <= 1
    assert not changed_outside(image, SOURCE, MASK)


def test_a_masks_transparent_part_is_repainted(z_image):
    transparent = SOURCE.convert("RGBA")
    transparent.putalpha(ImageChops.invert(MASK))
    expected = z_image(images=[SOURCE], mask=MASK).images
    for mask in (transparent, MASK.convert("1"), MASK.convert("RGBA")):
        assert z_image(images=[SOURCE], mask=mask).images == expected


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("linear_vae")
def test_every_family_starts_from_an_image_and_keeps_it_outside_a_mask(family, models):
    source, mask = random_image(131, 77), box_mask(131, 77, BOX)
    fields = {"images": [source], "height": None, "width": None, "num_inference_steps": 4, "strength": 0.5}
    with Engine(models(family), device="cpu") as engine:
        *events, result = engine.stream(small_request(family, mask=mask, **fields))
    assert [event for event in events if isinstance(event, Progress)] == [Progress(1, 2), Progress(2, 2)]
    assert result.images[0].size == (result.settings["width"], result.settings["height"]) == source.size
    assert not changed_outside(result.images[0], source, mask)
    assert levels(result.images[0].crop(BOX), source.crop(BOX)) > 20


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_the_sampling_fields(family, models, monkeypatch):
    with Engine(models(family), device="cpu") as engine:
        skip_vae_decoding(engine, monkeypatch)

        fixed = {"num_inference_steps": 3} | ({"prior_token_ids": range(6)} if family == "glm_image" else {})

        def latents(**fields):
            return engine.generate(small_request(family, **fixed | fields)).latents

        plain = latents()
        for same in ({"sampler": "euler"}, {"generator_device": "cpu"}, {"cfg_truncation": 1.0}):
            assert difference(latents(**same), plain) <= FINAL_LATENTS
        for other in ({"sampler": "dpmpp_2m"}, {"sampler": "unipc"}, {"sigmas": [1, 0.3, 0.1]}, {"cfg_truncation": 0}):
            assert difference(latents(**other), plain) > 20 * FINAL_LATENTS
        noise = torch.randn(plain.shape, generator=torch.manual_seed(5))
        assert difference(latents(latents=noise, seed=1), latents(latents=noise, seed=2)) <= FINAL_LATENTS
        with pytest.raises(InputError, match=r"latents has the shape .* this request takes \[1, "):
            latents(latents=noise[..., 1:])


def test_sigmas_latents_and_embeddings_mean_what_they_mean_in_diffusers(z_image, reference, pipelines):
    embeds, negative = pipelines("z_image")[1].encode_prompt("a fox", negative_prompt="dull")
    fields = {"sigmas": [0.9, 0.5, 0.2], "latents": torch.randn(1, 16, 8, 12, generator=torch.manual_seed(3))}
    fields |= {"prompt": None, "prompt_embeds": embeds, "negative_prompt_embeds": negative, "guidance_scale": 2.0}
    result = z_image(**SIZE, **fields, num_inference_steps=None)
    assert (levels(result.images[0], reference("", **fields)) <= 1, result.warnings) == (True, [])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mask": MASK}, "there is none; give it in images"),
        ({"images": [SOURCE], "mask": box_mask(64, 64, BOX)}, "The mask is 64 x 64, and the first image is 96 x 64"),
        ({"images": [SOURCE], "mask": Image.new("L", (96, 64))}, "nothing to repaint"),
        ({"images": [SOURCE], "strength": 0}, "leaves none of the 5 steps"),
        ({"sigmas": [0.5, 0.5]}, "should fall at every step"),
        ({"sigmas": [14.6, 1]}, "from at most 1"),
        ({"latents": torch.full((1, 16, 128, 128), torch.nan)}, "NaN"),
    ],
)
def test_refusals(fields, message, z_image):
    with pytest.raises(InputError, match=message):
        z_image(**fields)


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"images": [SOURCE], "mask": MASK.resize((192, 128))}, "so the mask is resized"),
        ({"images": [random_image(100, 70)]}, "The image is 100 x 70, and the result 96 x 64, so it is stretched"),
        (
            {"images": [random_image(64, 64)], "width": 192, "height": 64},
            "64 x 64, and is stretched to the result's 192 x 64",
        ),
        ({"images": [SOURCE], "mask": MASK, "width": 64, "height": 64}, "96 x 64, and is stretched"),
        ({"guidance_scale": 1, **SIZE}, "ComfyUI's cfg 1 is guidance_scale 0 here"),
        ({"sigmas": [1, 0.5, 0], **SIZE}, "num_inference_steps has no effect: sigmas gives 2 steps"),
        ({"control_scale": 1, **SIZE}, "there is no control_image"),
    ],
)
def test_warnings(fields, warning, z_image):
    assert [warning in text for text in z_image(**fields).warnings] == [True]
