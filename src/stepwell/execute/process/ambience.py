from stepwell.execute.process.interpreter import InterpreterState  # moved

__all__ = ["InterpreterState"]
