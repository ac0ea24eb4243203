"""Suites, the runner, baselines, statistics and reports."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlenvs.benchmarks.bench import run_suite

__all__ = ["run_suite"]


def __getattr__(name: str) -> Any:
    """Load on first use, so that the command line starts quickly."""
    if name == "run_suite":
        from rlenvs.benchmarks.bench import run_suite

        return run_suite
    raise AttributeError(f"module 'rlenvs.benchmarks' has no attribute {name!r}")
