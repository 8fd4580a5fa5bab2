"""Score each CSV file of a folder or a bucket's prefix, and merge the scores into one table."""

import json

import pandas as pd

import stepwell as sw


@sw.step
def score(batch: sw.File, model: sw.File) -> pd.DataFrame:
    entry = json.loads(model.read_text())
    coefficients = pd.Series(entry["coefficients"])
    table = pd.read_csv(batch, sep=None, engine="python", encoding="utf-8-sig").dropna(how="all")
    patients = table.rename(columns=str.strip).rename(columns=str.lower)[coefficients.index]
    scores = patients.astype(float).dot(coefficients) + entry["intercept"]
    return pd.DataFrame({"file": batch.name, "row": table.index + 1, "score": scores})


@sw.step
def merge(scores: list[pd.DataFrame]) -> pd.DataFrame:
    if not scores:
        raise sw.Skip("there are no CSV files to score")
    table = pd.concat(scores, ignore_index=True)
    table.to_csv(sw.context().output_dir / "scores.csv", index=False)
    sw.log_metric("rows", len(table))
    return table


@sw.pipeline
def main(data: str = "batches", model: sw.File = sw.File("model.json")) -> pd.DataFrame:
    """`data` is a folder, or a URL such as s3://bucket/patients."""
    return merge(score.map(sw.files(data, include="**/*.csv"), model=model))
