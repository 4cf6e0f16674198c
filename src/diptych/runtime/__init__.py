"""The kinds of work that a request is made of, and the runners that execute them.

A family's program yields the work of `work.py`. The step loop gives a `Prefill` to `prefill_runner.py`, batches
`Decode` in `decode_runner.py` and `Denoise` in `denoise_runner.py`, and calls a `Compute` directly. `model.py`
says what a family must provide.
"""
