from stepwell.backends.azure.ml_backend import parse_environment as parse_environment  # moved
