from stepwell.config.settings import target_of as target_of  # moved
