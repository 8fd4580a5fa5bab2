"""stepwell.yaml, profiles and the routing of tags."""
