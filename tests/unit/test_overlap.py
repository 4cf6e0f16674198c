"""Micro-batches and scattered tokens, without processes. `tests/distributed` compares whole layouts."""

import threading

import pytest
import torch

from diptych.layers.lanes import run_in_lanes

CPU = torch.device("cpu")


def test_lanes_take_turns_in_a_fixed_order_under_the_callers_mode():
    order = []

    def work(name, turns):
        def run(lane):
            for _ in range(turns):
                order.append(name)
                lane.pass_turn()
            return name, torch.is_inference_mode_enabled()

        return run

    with torch.inference_mode():
        assert run_in_lanes(work("a", 2), work("b", 4), CPU) == [("a", True), ("b", True)]
    assert "".join(order) == "ababbb"


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_in_either_lane_is_raised_and_ends_both(failing):
    def endless(lane):
        while True:
            lane.pass_turn()

    def fail(lane):
        lane.pass_turn()
        raise MemoryError("full")

    threads = threading.active_count()
    with pytest.raises(MemoryError, match="full"):
        run_in_lanes(*((fail, endless) if failing == 0 else (endless, fail)), CPU)
    assert threading.active_count() == threads
