"""Workloads, and commands that count or time them. Run one with `python -m benchmarks.NAME`.

`plan_accy` and `plan_inductor` count launches and bytes, and need no GPU. `gpu` measures time.
"""
