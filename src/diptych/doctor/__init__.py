"""`diptych doctor`: tests whether this machine, and a model's files, are fit to run Diptych.

`diagnosis` decides which checks run, and `supervisor` runs them in child processes, so that one that hangs or crashes
is only a finding. Neither imports torch. `system`, `kernels`, `collectives`, `end_to_end` and `model_files` each have
a function `checks`, which `child` calls.
"""
