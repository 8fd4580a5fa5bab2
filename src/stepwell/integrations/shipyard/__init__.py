"""This front end runs the job files of Batch Shipyard. Start reading at `graph.pipeline_of`."""
