"""The loop that joins the layers: run and plan."""
