from stepwell.execute.process.randomness import process_makers  # moved

__all__ = ["process_makers"]
