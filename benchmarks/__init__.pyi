from .bench import run_suite as run_suite
