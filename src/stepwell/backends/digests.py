from stepwell.backends.image_registry import registry_digest as registry_digest  # moved
