from stepwell.runner.cancel import cancel_run  # moved

__all__ = ["cancel_run"]
