"""Checks many programs, and keeps a shrunk test for each distinct fault."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import hypothesis
from hypothesis.internal.conjecture import providers

from tests.fuzz.generate import programs
from tests.fuzz.gradients import check_training, in_float64
from tests.fuzz.oracle import Fault, Untraceable, check_program
from tests.fuzz.shrink import reproducer, shrink

_SHRUNK_OF_A_SIGNATURE = 3


@dataclass
class Campaign:
    cubins: bool = False
    all_symbolic: bool = False
    gradients: bool = False
    outcomes: Counter = field(default_factory=Counter)  # passed, failed or untraceable
    kinds: Counter = field(default_factory=Counter)  # how many programs had each kind of kernel
    signatures: Counter = field(default_factory=Counter)
    reproducers: list = field(default_factory=list)

    def run(self, count, seed, after_each=lambda: None):
        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=count,
            phases=[hypothesis.Phase.generate],
            database=None,
            deadline=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(programs(all_symbolic=self.all_symbolic))
        def attempt(program):
            program = in_float64(program) if self.gradients else program
            self.outcomes[self._outcome(program)] += 1
            after_each()

        # Hypothesis mixes in the numbers of the project's source, so each edit would be a new seed.
        with mock.patch.object(providers, "_get_local_constants", providers.Constants):
            attempt()
        return self

    def _outcome(self, program):
        with contextlib.suppress(Untraceable):
            try:
                self.kinds.update(self._check(program))
            except Fault as fault:
                self._keep(program, fault)
                return "failed"
            return "passed"
        return "untraceable"

    def _check(self, program):
        if self.gradients:
            return check_training(program)
        return check_program(program, cubins=self.cubins)

    def _keep(self, program, fault):
        self.signatures[fault.signature] += 1
        if self.signatures[fault.signature] <= _SHRUNK_OF_A_SIGNATURE:
            program, fault = shrink(program, fault, self._check)
            test = reproducer(program, cubins=self.cubins, gradients=self.gradients)
            self.reproducers.append(f"# {fault}\n{test}\n")
