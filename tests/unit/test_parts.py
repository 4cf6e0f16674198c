"""Invariants of the small parts: pages, scheduling, sampling, streaming text, FP8 and layers."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from diptych.engine.scheduler import DECODE_COST, Scheduler, cost_of
from diptych.kernels.fp8 import quantize
from diptych.kv.pool import Lease, PagePool, PageShape
from diptych.kv.prefix_cache import PrefixCache
from diptych.layers.batch import Row, SpanBatch, shard_rows
from diptych.layers.build_config import BuildConfig
from diptych.models.common.tokenizer import IncrementalDetokenizer
from diptych.models.hunyuan_image3.networks import DenoiseInputs, Networks
from diptych.models.hunyuan_image3.sequence import Tokens
from diptych.runtime.sampler import NOT_FINITE, SamplingParams, sample
from support import difference

CPU = torch.device("cpu")
small = st.integers(0, 3)


@given(st.lists(st.tuples(st.sampled_from(["write", "fork", "truncate", "remember", "recall"]), small, small)))
def test_leases_keep_their_content_and_return_every_page(operations):
    pool = PagePool(PageShape(1, 1, 1, torch.float32), 1000, CPU)
    cache, leases = PrefixCache(pool, 2), [Lease(pool) for _ in range(4)]
    for step, (operation, number, amount) in enumerate(operations):
        lease = leases[number]
        if operation == "write":
            pool.storage[:, lease.grow(amount + 1)] = step
            lease.commit([step] * amount)
        elif operation == "fork":
            lease.fork(leases[amount], max(len(leases[amount]) - 1, 0))
        elif operation == "truncate":
            lease.truncate(amount)
        elif operation == "remember":
            cache.remember(lease)
        else:
            entry = cache.nearest(leases[amount].token_keys)
            lease.fork(entry, entry.common(leases[amount].token_keys))
        for each in leases:
            assert each.export()[0, :, 0, 0, 0].tolist() == each.token_keys.tolist()
    cache.make_room(pool.capacity)
    assert pool.capacity - pool.free == len({page for lease in leases for page in lease.pages})


@given(st.lists(st.tuples(st.integers(1, 100), st.integers(1, 5), st.booleans()), max_size=12))
def test_the_scheduler_admits_in_order_within_its_means_and_finishes(jobs):
    scheduler, admitted = Scheduler(pages=100, slots=3), []
    left = {number: ticks for number, (_, ticks, _) in enumerate(jobs)}
    for number, (pages, _, _) in enumerate(jobs):
        scheduler.request(number, pages)
    while left:
        while (job := scheduler.admit()) is not None:
            admitted.append(job)
            scheduler.set_decoding(job, jobs[job][2])
        running = [job for job in admitted if job in left]
        assert 1 <= len(running) <= 3
        assert sum(jobs[job][0] for job in running) <= 100
        batch = scheduler.choose()
        assert batch == [job for job in running if jobs[job][2]] or (len(batch) == 1 and not jobs[batch[0]][2])
        scheduler.charge(batch, 1)
        for job in batch:
            left[job] -= 1
            if not left[job]:
                del left[job]
                scheduler.remove(job)
    assert admitted == list(range(len(jobs)))


def test_one_brief_job_at_a_time_goes_ahead_of_the_queue():
    scheduler = Scheduler(pages=10, slots=1)
    for job in ("picture 1", "picture 2", "text 1", "text 2"):
        scheduler.request(job, 9 if job == "picture 2" else 2, text_only=job.startswith("text"))
    assert list(iter(scheduler.admit, None)) == ["picture 1", "text 1"]
    scheduler.remove("picture 1")
    assert scheduler.admit() is None
    scheduler.remove("text 1")
    assert list(iter(scheduler.admit, None)) == ["picture 2"]


def test_a_denoising_step_is_worth_about_fifty_decode_steps():
    scheduler, turns = Scheduler(pages=2, slots=2), []
    for job in ("paint", "write"):
        scheduler.request(job, 1)
        scheduler.set_decoding(scheduler.admit(), job == "write")
    for _ in range(1000):
        turns += (batch := scheduler.choose())
        scheduler.charge(batch, cost_of(8194) if batch == ["paint"] else DECODE_COST)
    assert 45 < turns.count("write") / turns.count("paint") < 55


@settings(max_examples=40)
@given(
    st.integers(0, 99),
    st.builds(SamplingParams, st.floats(0.1, 3), st.integers(0, 50), st.floats(0, 1), st.sampled_from([1.0, 1.7])),
)
def test_sampling_has_the_distribution_of_transformers(seed, sampling):
    from transformers.generation import logits_process as theirs

    logits, history = 3 * torch.randn(1, 40, generator=torch.Generator().manual_seed(seed)), torch.tensor([[1, 2, 9]])
    scores = theirs.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(history, logits)
    scores = theirs.SuppressTokensLogitsProcessor([0, 5])(history, scores)
    scores = theirs.TemperatureLogitsWarper(sampling.temperature)(history, scores)
    scores = theirs.TopPLogitsWarper(sampling.top_p)(
        history, theirs.TopKLogitsWarper(sampling.top_k or 40)(history, scores)
    )

    rows, vocabulary = 2000, torch.arange(40)
    masks = torch.isin(vocabulary, history), torch.isin(vocabulary, torch.tensor([0, 5]))
    draws = torch.arange(rows, dtype=torch.float64) / rows
    tokens = sample(logits.expand(rows, -1), torch.tensor([sampling.as_row(40)] * rows), draws, *masks)
    assert difference(tokens.bincount(minlength=40) / rows, scores.softmax(1)[0]) < 1.1 / rows


def test_greedy_takes_the_first_of_equals_and_broken_rows_are_marked():
    logits, none = torch.tensor([[0, 2, 2.0], [torch.nan, 0, 0], [torch.inf, 0, 0], [1, 0, 5]]), torch.tensor(False)
    tokens = sample(logits, torch.tensor([SamplingParams().as_row(3)] * 4), torch.full((4,), 0.999), none, none)
    assert tokens.tolist() == [1, NOT_FINITE, NOT_FINITE, 2]


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*" '.,ntvresm", " ", " '", " n", "山", "🎨", "<think>"])), st.sets(st.integers(0, 20)))
def test_streamed_text_joins_to_the_decoded_text(engines, pieces, lost):
    tokenizer, deltas = engines("tiny-instruct")._loaded.model.template.tokenizer, []
    ids = [token for piece in pieces for token in tokenizer.encode(piece)]
    ids = [token for number, token in enumerate(ids) if number not in lost]  # breaks characters apart
    transcript = IncrementalDetokenizer(tokenizer, deltas.append)
    for token in ids:
        transcript.add(token)
    assert transcript.finish() == "".join(deltas) == tokenizer.tidy(tokenizer.decode(ids))


def test_clean_up_removes_the_spaces_that_the_publisher_removes(engines):
    tidy = engines("tiny-instruct")._loaded.model.template.tokenizer.tidy
    assert (
        tidy("it 's , do n't ! I 'm a ' b we 've they 're ? ok . x ;") == "it's, don't! I'm a'b we've they're? ok. x ;"
    )


@given(st.integers(0, 99), st.integers(-40, 40))
def test_fp8_keeps_three_bits_at_any_scale(seed, exponent):
    x = torch.randn(4, 64, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    x[0] = 0
    error = (quantize(x).dequantize() - x).abs()
    assert (error <= (x.abs() / 16).maximum(x.abs().amax(1, keepdim=True) * 2**-17)).all()


def test_the_plain_path_is_differentiable(engines):
    model = engines("tiny-instruct")._loaded.model
    networks = Networks(model.config, BuildConfig())
    networks.load_state_dict(model.networks.state_dict())
    torch.manual_seed(0)
    latents = networks.vae.sample(networks.vae.encode(torch.randn(1, 3, 64, 64)), torch.randn(1, 8, 4, 4))
    row = Row(Tokens((0,) * 17, grids=((1, 4, 4),)).positions(), [(1, 17)])
    velocity = networks.velocities(
        latents, torch.tensor([0.5, 0.4]), 1.0, DenoiseInputs(shard_rows([row], None, CPU), 1, networks.graph_runner)
    )
    text = networks.backbone(networks.backbone.embed(torch.arange(3)), SpanBatch.pack([Row(np.ones((3, 2), int))], CPU))
    seen = networks.vision(torch.randn(1, 24, 768), (4, 5))
    sum(
        part.square().mean() for part in (networks.vae.decode(velocity), networks.backbone.logits(text), seen)
    ).backward()
    assert [name for name, p in networks.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []
