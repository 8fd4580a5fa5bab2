"""Fit a ridge regression, and register it if it beats the best model so far."""

import json
from pathlib import Path

import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import train_test_split

import stepwell as sw

FEATURES = ["age", "sex", "bmi", "bp", "s1", "s2", "s3", "s4", "s5", "s6"]
TARGET = "target"


@sw.step
def load(data: sw.File) -> pd.DataFrame:
    table = pd.read_csv(data, sep=None, engine="python", encoding="utf-8-sig").dropna(how="all")
    patients = table.rename(columns=str.strip).rename(columns=str.lower)[[*FEATURES, TARGET]]
    return patients.astype(float)


@sw.step
def split(patients: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    training, held_out = train_test_split(patients, test_size=0.2, random_state=0)
    return training, held_out


@sw.step
def train(training: pd.DataFrame, held_out: pd.DataFrame, alpha: float) -> Ridge:
    model = Ridge(alpha=alpha).fit(training[FEATURES], training[TARGET])
    mse = mean_squared_error(held_out[TARGET], model.predict(held_out[FEATURES]))
    print(f"Fitted {len(training)} patients with alpha={alpha}")
    sw.log_metric("mse", mse)
    return model


@sw.step(cache=False)
def evaluate(registry: Path) -> dict[str, float | None]:
    """The new model's error, which `train` gives even when it is reused, and the one to beat."""
    mse = sw.context().metrics["train"]["mse"]
    registered = [json.loads(path.read_text()) for path in registry.glob("model-*.json")]
    return {"mse": mse, "to_beat": min((each["mse"] for each in registered), default=None)}


@sw.step(cache=False)
def register(model: Ridge, errors: dict[str, float | None], registry: Path) -> None:
    mse, to_beat = errors["mse"], errors["to_beat"]
    if to_beat is not None and not mse < to_beat:
        raise sw.Skip(f"mse {mse:.1f} doesn't beat {to_beat:.1f}")
    entry = {
        "build": sw.context().labels.get("build"),
        "mse": mse,
        "alpha": model.alpha,
        "intercept": model.intercept_,
        "coefficients": dict(zip(FEATURES, model.coef_, strict=True)),
    }
    versions = [int(path.stem.removeprefix("model-")) for path in registry.glob("model-*.json")]
    path = registry / f"model-{max(versions, default=0) + 1}.json"
    registry.mkdir(parents=True, exist_ok=True)
    with open(path, "x") as file:
        print(json.dumps(entry, indent=2), file=file)
    print(f"Registered {path.name} from build {entry['build']}")


@sw.pipeline
def main(
    data: sw.File = sw.File("diabetes.csv"),
    alpha: float = 0.5,
    registry: Path = Path("registry"),
) -> dict[str, float | None]:
    training, held_out = split(load(data))
    model = train(training, held_out, alpha)
    errors = evaluate.options(after=[model])(registry)
    register(model, errors, registry)
    return errors
