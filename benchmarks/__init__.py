"""Workloads, and commands that count or time them. Run one with `python -m benchmarks.NAME`.

`plan_accy` and `plan_inductor` count launches, bytes and memory, and `planning` times the planner.
Those need no GPU. `gpu` measures the time of the compiled workloads.
"""
