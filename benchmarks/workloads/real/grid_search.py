from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GridSearchCV

import stepwell as sw


@sw.step
def load():
    return make_classification(4000, random_state=0)


@sw.step
def search(data):
    grid = {"max_depth": [4, 8, 16], "min_samples_leaf": [1, 5]}
    return GridSearchCV(RandomForestClassifier(random_state=0), grid, cv=3, n_jobs=2).fit(*data)


@sw.step
def report(found):
    return round(found.best_score_ * 1000) + 0


@sw.pipeline
def main():
    return report(search(load()))
