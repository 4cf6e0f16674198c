"""Ranks take the same path even if their process groups round a sum differently, which NCCL does not rule out."""

import re

import pytest

import loras
from diptych import Request
from diptych.errors import NotFiniteError
from ranks import run_on_ranks
from support import quick, small_request
from tiny_pipelines import random_image

TP, AR = "tensor_parallel_size", "ar_tensor_parallel_size"
# Two decoding groups of four ranks. With two ranks, the order of a sum would not matter.
TWO_GROUPS = {TP: 4, AR: 4, "dtype": "bfloat16"}
GLM_GROUPS = TWO_GROUPS | {TP: 2, "ulysses_degree": 2, "cfg_parallel_size": 2}
RESIDUAL = {"cache_backend": "residual", "cache_config": {"threshold": 100, "max_warmup_steps": 1}}

# When all tokens are about as likely, other noise nearly always draws another one.
FLAT = {"temperature": 100.0, "top_k": 0, "top_p": 1.0, "seed": 1}
ANSWER = Request(prompt="a fox", output="text", max_new_tokens=8, **FLAT)
CODES = small_request("glm_image", images=[random_image(32, 32, 1)], num_inference_steps=1, logprobs=True, **FLAT)
STEPS = small_request("z_image", height=32, width=32, num_inference_steps=4)
UNGUIDED = quick(guidance_scale=1, num_inference_steps=1)  # so the two CFG groups exchange nothing

JOBS = {
    "tokens": ("tiny-instruct", TWO_GROUPS | {"cfg_parallel_size": 2}, ANSWER, None),
    "codes": ("glm_image", GLM_GROUPS | {"num_speculative_tokens": 0}, CODES, "coarse"),
    "guessed codes": ("glm_image", GLM_GROUPS | {"num_speculative_tokens": 3}, CODES, "coarse"),
    "skips": ("z_image", RESIDUAL | {TP: 4, "ring_degree": 2}, STEPS, None),
    "tipped skips": ("z_image", RESIDUAL | {TP: 4, "cfg_parallel_size": 2}, STEPS, "distance"),
    "overflow": ("tiny-instruct", {TP: 4, "cfg_parallel_size": 2}, UNGUIDED, "overflow"),
}


@pytest.fixture(scope="module")
def outcomes(models, tmp_path_factory):
    """For each job, every rank's result or error, and the tokens that every rank would have sampled by itself."""
    jobs = {
        name: ("generate_with_unequal_sums", models(model), options | {"device": "cpu"}, (request, error))
        for name, (model, options, request, error) in JOBS.items()
    }
    model = models("tiny-instruct")
    lora, other_lora = (
        str(loras.save(loras.for_every_layer(model, layers), tmp_path_factory.mktemp("lora")))
        for layers in ("qkv_proj", "o_proj")
    )
    requests = [ANSWER.model_copy(update=fields) for fields in ({"seed": 2}, {"seed": 3}, {"lora": lora}, {})]
    faults = requests, {2: (3, 5), 3: range(8)}, other_lora
    jobs["hosts"] = "generate_on_unequal_hosts", model, {TP: 4, "cfg_parallel_size": 2, "device": "cpu"}, faults
    ranks = run_on_ranks(8, jobs, tmp_path_factory.mktemp("ranks"))
    return {name: tuple(zip(*ranks[name], strict=True)) for name in jobs}


@pytest.mark.parametrize("job", ["tokens", "codes"])
def test_all_ranks_take_the_first_groups_tokens(job, outcomes):
    results, own_tokens = outcomes[job]
    count = len(results[0].token_ids)
    assert own_tokens[0][:count] != own_tokens[-1][:count]  # or this would test nothing
    assert [result.token_ids for result in results] == [own_tokens[0][:count]] * 8


def test_all_ranks_accept_the_first_groups_guesses(outcomes):
    results, own_tokens = outcomes["guessed codes"]
    assert own_tokens[0] != own_tokens[-1]
    assert len({(tuple(result.token_ids), result.timings["decode_passes"]) for result in results}) == 1
    assert results[0].timings["tokens_per_pass"] > 1
    assert [result.token_logprobs for result in results] == [results[0].token_logprobs] * 8


def test_a_step_is_skipped_only_if_all_ranks_would_skip_it(outcomes):
    skipped, tipped = ({each.timings["cached_steps"] for each in outcomes[job][0]} for job in ("skips", "tipped skips"))
    assert len(skipped) == 1
    assert skipped != tipped == {0}


def test_an_overflow_in_one_group_fails_the_request_on_all_ranks(outcomes):
    assert [type(error) for error in outcomes["overflow"][0]] == [NotFiniteError] * 8


def test_a_request_that_a_rank_cannot_prepare_fails_everywhere_with_that_ranks_cause(outcomes):
    for two_failed, all_failed, _, following in outcomes["hosts"][0]:
        assert re.match(r"Rank 3 could not prepare the request\. .*rank 3 is full", str(two_failed))
        assert re.match(r"The host ran out of memory .*rank 0 is full", str(all_failed))
        assert len(following.token_ids) == 8


def test_a_request_fails_if_the_ranks_read_different_lora_files(outcomes):
    assert all("different files" in str(error) for _, _, error, _ in outcomes["hosts"][0])
