"""This front end runs Kedro projects. Start reading at `graph.as_pipeline`."""
