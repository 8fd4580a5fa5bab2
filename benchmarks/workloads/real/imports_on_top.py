import pandas as pd
import torch
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression

import stepwell as sw


@sw.step
def load():
    features, labels = make_classification(2000, random_state=0)
    return pd.DataFrame(features).assign(label=labels)


@sw.step
def fit_linear(table):
    return LogisticRegression().fit(table.drop(columns="label").values, table.label)


@sw.step
def fit_network(table):
    torch.manual_seed(0)
    features = torch.tensor(table.drop(columns="label").values).float()
    network = torch.nn.Linear(20, 2)
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    for _ in range(50):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(features), torch.tensor(table.label)).backward()
        optimizer.step()
    return network


@sw.step
def compare(table, linear, network):
    features = table.drop(columns="label").values
    guesses = network(torch.tensor(features).float()).argmax(1).numpy()
    return int((linear.predict(features) == guesses).sum()) + 0


@sw.pipeline
def main():
    table = load()
    return compare(table, fit_linear(table), fit_network(table))
