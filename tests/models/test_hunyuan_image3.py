"""HunyuanImage-3.0 against what the publisher's code computes from the tiny checkpoints."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from diptych import Request
from diptych.engine.api import core_of
from diptych.models.hunyuan_image3.conditioning import Conditioning
from diptych.models.hunyuan_image3.preprocess import InputImage
from diptych.runtime import flow_matching
from support import CASES, FINAL_LATENTS, INTERMEDIATE, REQUEST_CASES, Case, difference, skip_vae_decoding
from tiny_pipelines import box_mask, random_image

NO_REUSE = {"kv_reuse": False, "enable_prefix_caching": False}

each_case = pytest.mark.parametrize("case", REQUEST_CASES, ids=lambda case: case.name)


def record(monkeypatch, owner, name):
    """Record the calls of a method. Return the list that receives each call's arguments and result."""
    calls, original = [], getattr(owner, name)

    def recording(*arguments):
        calls.append((arguments, original(*arguments)))
        return calls[-1][1]

    monkeypatch.setattr(owner, name, recording)
    return calls


@each_case
@pytest.mark.usefixtures("each_image_encoded_once")
def test_alone(case, engines, monkeypatch):
    engine = engines(case.checkpoint, enable_prefix_caching=False)
    if "output" not in case.spec:  # it has no pixels to compare with
        skip_vae_decoding(engine, monkeypatch)
    result = engine.generate(case.request())
    case.check(result)
    if case.image:
        assert result.timings["phase_reused_tokens"] == min(
            case.image.get("text_phase_common_prefix", 0),
            # The last generated token has not been run.
            len(case.text["prompt_ids"]) + len(case.text["generated_ids"]) - 1 if case.text else 0,
        )
        assert result.timings["branch_reused_tokens"] == case.image.get("cfg_common_prefix", 0)


@pytest.mark.parametrize("options", [{}, NO_REUSE], ids=["reuse", "no reuse"])
@pytest.mark.parametrize("checkpoint", ["tiny-base", "tiny-instruct", "tiny-distil"])
@pytest.mark.usefixtures("each_image_encoded_once")
def test_batched(checkpoint, options, engines, monkeypatch):
    engine = engines(checkpoint, **options)
    cases = [case for case in REQUEST_CASES if case.checkpoint == checkpoint]
    # The VAE sees one image's latents at a time, and `test_alone` compares each case's pixels. One batch does so too.
    pixels = checkpoint == "tiny-base" and not options
    if not pixels:
        skip_vae_decoding(engine, monkeypatch)
    results = engine.generate([case.request() for case in cases])
    for case, result in zip(cases, results, strict=True):
        case.check(result, pixels)
    assert any(result.timings["reused_tokens"] for result in results) == (not options)


@each_case
@pytest.mark.usefixtures("each_image_encoded_once")
def test_every_stage_without_reuse(case, engines, monkeypatch):
    engine, tensors = engines(case.checkpoint, **NO_REUSE), case.tensors
    skip_vae_decoding(engine, monkeypatch)
    networks = core_of(engine).model.networks
    prefixes = record(monkeypatch, Conditioning, "prefix")
    noises = record(monkeypatch, Conditioning, "initial_noise")
    samples = record(monkeypatch, networks.vae, "sample")
    visions = record(monkeypatch, networks.vision, "forward")
    logits = record(monkeypatch, networks.backbone, "logits")
    velocities = record(monkeypatch, networks, "predict")
    result = engine.generate(case.request())

    for index in range(len(case.spec.get("cond_images", []))):
        (_, noise), latent = samples[index]
        assert torch.equal(noise, tensors[f"cond.{index}.posterior_noise"].squeeze(2))
        assert difference(latent, tensors[f"cond.{index}.latent"]) <= INTERMEDIATE
        assert difference(visions[index][1][0], tensors[f"cond.{index}.vit_embeds"]) <= INTERMEDIATE

    sequences = [arguments[1] for arguments, _ in prefixes]
    if case.text:
        prompt = sequences.pop(0)
        assert list(prompt.ids) == case.text["prompt_ids"]
        assert [list(span) for span in prompt.spans] == case.text["full_attention_spans"]
        assert prompt.positions().T.tolist() == [case.text["rope_y"], case.text["rope_x"]]
        assert difference(logits[0][1][0], tensors["text.prefill_logits"]) <= INTERMEDIATE
        # One step may have run ahead of the stop token.
        assert min(difference(row[0], tensors["text.last_logits"]) for _, row in logits[-2:]) <= INTERMEDIATE

    if case.image:
        template = core_of(engine).model.template
        image_tokens = template.image_tokens(template.buckets[case.image["ratio_index"]]) + template.ending
        assert torch.equal(noises[0][1].float(), tensors["noise"])
        sigmas = flow_matching.shifted_sigmas(result.settings["num_inference_steps"], result.settings["flow_shift"])
        assert (1000 * sigmas[:-1]).tolist() == pytest.approx(case.image["timesteps"], abs=1e-3)
        for row, (branch, prefix) in enumerate(zip(case.image["ids"], sequences, strict=True)):
            sequence = prefix + image_tokens
            assert list(sequence.ids) == case.image["ids"][branch]
            assert [list(span) for span in sequence.spans] == case.image["full_attention_spans"]
            assert sequence.positions().T.tolist() == [case.image["rope_y"], case.image["rope_x"]]
            for step, (_, (velocity,)) in enumerate(velocities):
                if f"velocity{step}.{branch}" in tensors:
                    assert difference(velocity[row : row + 1], tensors[f"velocity{step}.{branch}"]) <= INTERMEDIATE
        assert difference(result.latents, tensors["final_latents"]) <= FINAL_LATENTS


@pytest.mark.parametrize("case", [case for case in REQUEST_CASES if "cond_images" in case.spec], ids=lambda c: c.name)
def test_input_images_are_preprocessed_exactly(case, engines):
    parsed = core_of(engines(case.checkpoint)).model.request_parser.parse(case.request())
    for image, expected in zip(parsed.input_images, case.spec["cond_images"], strict=True):
        assert isinstance(image, InputImage)
        assert np.array_equal(image.vae_bytes.permute(1, 2, 0), Image.open(CASES / expected["vae_input"]))
        assert list(image.vision_grid) == expected["vit_grid"]
        assert torch.equal(image.patches(24)[0], load_file(CASES / expected["vit_input"])["pixel_values"])


def parsed_edit(engine, size, **fields):
    request = Request(prompt="a cat", images=[random_image(*size)], **fields)
    return core_of(engine).model.request_parser.parse(request)


@pytest.mark.parametrize(
    ("size", "fields", "mode"),
    [
        ((371, 233), {}, "crop"),
        ((256, 108), {}, "crop"),  # 21:9, which loses 7.2%
        ((600, 100), {}, "pad"),
        ((100, 600), {"output": "text"}, "pad"),
        ((371, 233), {"strength": 0.5}, "stretch"),
        ((371, 233), {"mask": box_mask(371, 233, (0, 0, 9, 9))}, "stretch"),
        ((600, 100), {"strength": 0.5}, "pad"),
        ((600, 100), {"strength": 0.5, "aspect_ratio": "1:1"}, "stretch"),
        ((600, 100), {"infer_align_image_size": True}, "stretch"),
    ],
)
def test_by_default_only_a_thin_edge_is_cropped_and_none_of_a_source(size, fields, mode, engines):
    engine = engines("tiny-instruct")
    (image,) = parsed_edit(engine, size, **fields).input_images
    fitted = {each: parsed_edit(engine, size, resize_mode=each).input_images[0] for each in ("crop", "stretch", "pad")}
    assert [each for each in fitted if torch.equal(fitted[each].vae_bytes, image.vae_bytes)] == [mode]


def test_a_padded_images_mask_is_padded_alike_and_keeps_a_single_pixel(engines):
    mask = box_mask(2048, 128, (2047, 0, 2048, 1))
    letterbox = parsed_edit(engines("tiny-instruct"), mask.size, mask=mask).letterbox
    assert (letterbox.bucket.size, letterbox[1:]) == ((512, 128), (0, 48, 512, 32))
    assert letterbox.latent_mask(mask)[0, 0].nonzero().tolist() == [[3, 31]]


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"strength": 0.5, "aspect_ratio": "1:1"}, "is 600 x 100, and is stretched to 256 x 256"),
        ({"mask": box_mask(600, 100, (0, 0, 9, 9)), "resize_mode": "crop"}, "things may be displaced"),
        ({"infer_align_image_size": True, "resize_mode": "pad"}, "resize_mode has no effect"),
    ],
)
def test_a_distortion_that_was_asked_for_is_named(fields, warning, engines):
    assert [warning in text for text in parsed_edit(engines("tiny-instruct"), (600, 100), **fields).warnings] == [True]


@pytest.mark.parametrize("name", ["vae", "vae_widths"])
def test_vae(name, engines):
    case = Case(name)
    vae, tensors = core_of(engines(case.checkpoint)).model.networks.vae, case.tensors
    mean, log_variance = posterior = vae.encode(tensors["encode.pixels"])
    assert difference(mean, tensors["encode.mean"].squeeze(2)) <= INTERMEDIATE
    assert difference(log_variance, tensors["encode.logvar"].squeeze(2)) <= INTERMEDIATE
    latent = vae.sample(posterior, tensors["encode.posterior_noise"].squeeze(2))
    assert difference(latent, tensors["encode.latent"]) <= INTERMEDIATE
    assert difference(vae.decode(tensors["decode.latent"]), tensors["decode.pixels"]) <= INTERMEDIATE
