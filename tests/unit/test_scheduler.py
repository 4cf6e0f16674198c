"""The scheduler's admission order, and how it shares time between decoding and denoising."""

from hypothesis import given
from hypothesis import strategies as st

from diptych.engine.scheduler import DECODE_COST, Scheduler, cost_of


@given(st.lists(st.tuples(st.integers(1, 100), st.integers(1, 5), st.booleans()), max_size=12))
def test_jobs_are_admitted_in_order_within_the_limits_and_all_finish(jobs):
    scheduler, admitted = Scheduler(pages=100, slots=3), []
    remaining = {number: ticks for number, (_, ticks, _) in enumerate(jobs)}
    for number, (pages, _, _) in enumerate(jobs):
        scheduler.request(number, pages)
    while remaining:
        while (job := scheduler.admit()) is not None:
            admitted.append(job)
            scheduler.set_decoding(job, jobs[job][2])
        running = [job for job in admitted if job in remaining]
        assert 1 <= len(running) <= 3
        assert sum(jobs[job][0] for job in running) <= 100
        batch = scheduler.choose()
        assert batch == [job for job in running if jobs[job][2]] or (len(batch) == 1 and not jobs[batch[0]][2])
        scheduler.charge(batch, 1)
        for job in batch:
            remaining[job] -= 1
            if not remaining[job]:
                del remaining[job]
                scheduler.remove(job)
    assert admitted == list(range(len(jobs)))


def test_one_text_only_job_at_a_time_may_skip_the_queue():
    scheduler = Scheduler(pages=10, slots=1)
    for job in ("image 1", "image 2", "text 1", "text 2"):
        scheduler.request(job, 9 if job == "image 2" else 2, text_only=job.startswith("text"))
    assert list(iter(scheduler.admit, None)) == ["image 1", "text 1"]
    scheduler.remove("image 1")
    assert scheduler.admit() is None
    scheduler.remove("text 1")
    assert list(iter(scheduler.admit, None)) == ["image 2"]


def test_a_denoising_step_is_worth_about_fifty_decode_steps():
    scheduler, turns = Scheduler(pages=2, slots=2), []
    for job in ("denoise", "decode"):
        scheduler.request(job, 1)
        scheduler.set_decoding(scheduler.admit(), job == "decode")
    for _ in range(1000):
        turns += (batch := scheduler.choose())
        scheduler.charge(batch, cost_of(8194) if batch == ["denoise"] else DECODE_COST)
    assert 45 < turns.count("decode") / turns.count("denoise") < 55
