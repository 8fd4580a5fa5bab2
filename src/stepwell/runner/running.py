from stepwell.runner.run import run_traced  # moved

__all__ = ["run_traced"]
