from stepwell.config.settings import section_types as section_types  # moved
