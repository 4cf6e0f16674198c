"""The token sampler, against transformers' logits processors."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from diptych import Engine
from diptych.kernels.sampling import NOT_FINITE, SamplingParams, exponential_noise, sample, token_seeds
from support import difference, small_request


@settings(max_examples=40)
@given(
    st.integers(0, 99),
    st.builds(
        SamplingParams,
        temperature=st.floats(0.1, 3),
        top_k=st.integers(0, 50),
        top_p=st.floats(0, 1),
        repetition_penalty=st.sampled_from([1.0, 1.7]),
        min_p=st.sampled_from([0.0, 0.05, 0.3, 1.0]),
    ),
)
def test_sampling_has_the_distribution_of_transformers(seed, sampling):
    from transformers.generation import logits_process as processors

    logits, history = 3 * torch.randn(1, 40, generator=torch.Generator().manual_seed(seed)), torch.tensor([[1, 2, 9]])
    scores = processors.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(history, logits)
    scores = processors.SuppressTokensLogitsProcessor([0, 5])(history, scores)
    scores = processors.TemperatureLogitsWarper(sampling.temperature)(history, scores)
    scores = processors.MinPLogitsWarper(sampling.min_p)(history, scores)  # before top-k and top-p, as in vLLM
    scores = processors.TopPLogitsWarper(sampling.top_p)(
        history, processors.TopKLogitsWarper(sampling.top_k or 40)(history, scores)
    )

    rows, vocabulary = 500, torch.arange(40)
    masks = torch.isin(vocabulary, history), torch.isin(vocabulary, torch.tensor([0, 5]))
    seeds = torch.tensor(token_seeds(seed, rows))
    tokens = sample(logits.expand(rows, -1), torch.tensor([sampling.as_row(40)] * rows), seeds, *masks)
    gumbel_noise = -exponential_noise(seeds[:, None], vocabulary).log()
    assert tokens.tolist() == (scores + gumbel_noise).argmax(1).tolist()


def test_the_noise_samples_each_token_as_often_as_its_probability_says():
    rows, none = 40_000, torch.tensor(False)
    probabilities = torch.tensor([0.5, 0.2, 0.2, 0.08, 0.015, 0.004, 0.001])
    params = torch.tensor(SamplingParams(temperature=1).as_row(7)).expand(rows, -1)
    tokens = sample(probabilities.log().expand(rows, -1), params, torch.tensor(token_seeds(0, rows)), none, none)
    expected = rows * probabilities
    assert ((tokens.bincount() - expected) ** 2 / expected).sum() < 22.5  # chi-squared, at a level of 0.001


def test_the_noise_is_that_of_splitmix64_and_a_seed_keeps_its_meaning():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]  # its first numbers for 1234567
    expected = -torch.log1p(-torch.tensor([number / 2**64 for number in published]))
    assert difference(exponential_noise(torch.tensor(1234567), torch.arange(1, 4)), expected) < 1e-6
    assert token_seeds(7, 2) == token_seeds(7, 9)[:2] == [-1526448687927890344, 610735763742393210]


def test_greedy_breaks_ties_by_the_lowest_id_and_marks_rows_that_are_not_finite():
    logits, none = torch.tensor([[0, 2, 2.0], [torch.nan, 0, 0], [torch.inf, 0, 0], [1, 0, 5]]), torch.tensor(False)
    tokens = sample(logits, torch.tensor([SamplingParams().as_row(3)] * 4), torch.arange(4), none, none)
    assert tokens.tolist() == [1, NOT_FINITE, NOT_FINITE, 2]


@pytest.mark.parametrize("name", ["glm_image", "tiny-instruct"])
@pytest.mark.usefixtures("short_previews")
def test_a_request_with_a_min_p_of_one_is_greedy(name, models):
    fields = {"output": "text", "max_new_tokens": 8, "height": None, "width": None} if name == "tiny-instruct" else {}
    flat = {"temperature": 50, "top_k": 0, "top_p": 1}
    with Engine(models(name), device="cpu") as engine:
        greedy, narrowed, sampled = (
            engine.generate(small_request(name, **fields, **own))
            for own in ({"temperature": 0}, flat | {"min_p": 1}, flat)
        )
    assert narrowed.token_ids == greedy.token_ids != sampled.token_ids
    assert narrowed.settings["min_p"] == 1
