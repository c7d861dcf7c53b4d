"""Runs the GPU tests that need no Ray, and reports each as it ends. Without a GPU they skip themselves."""

import sys
from dataclasses import dataclass

import pytest

from benchmarks.gpu_check.job import Job


@dataclass(frozen=True)
class Reporter:
    """A pytest plugin that reports each result at once, since the deadline may come before pytest's summary."""

    job: Job

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self.job.report(test=report.nodeid, passed=False, error=report.longreprtext[-2000:])
        elif report.when == "call":
            self.job.report(test=report.nodeid, passed=report.passed)


def main(job: Job) -> None:
    options = ["-m", "gpu and not cluster", "--tb=short", "--basetemp", f"{job.scratch}/tests"]
    sys.exit(pytest.main(["tests/gpu/test_gpu.py", "tests/gpu/test_gpu_runs.py", *options], [Reporter(job)]))


if __name__ == "__main__":
    main(Job.from_command_line())
