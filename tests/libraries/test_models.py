"""Fitted models count by what they have learned, in any process and after any use."""

import io
import os
import subprocess
import sys

import numpy as np
import pytest

from stepwell.fingerprint.values.digest import digest_value
from stepwell.store.encoding.codecs import decode, encode

DATA = np.random.default_rng(0).random((60, 4))


def digest(value, **options):
    return digest_value(value, root="", **options).digest


def reloaded(value):
    stored = io.BytesIO()
    codec = encode(value, stored, external=lambda _: None)
    stored.seek(0)
    return decode(codec, stored, external=str)


def fitted(data):
    from sklearn import cluster, ensemble, linear_model, neighbors, pipeline, preprocessing, svm
    from sklearn.feature_extraction.text import TfidfVectorizer

    target = (data[:, 0] > 0.5).astype(int)
    models = [
        linear_model.Ridge(),
        ensemble.RandomForestClassifier(3, random_state=0, n_jobs=2),
        ensemble.GradientBoostingRegressor(n_estimators=3, random_state=0),
        ensemble.HistGradientBoostingClassifier(max_iter=3),
        neighbors.KNeighborsClassifier(algorithm="kd_tree"),
        neighbors.KNeighborsRegressor(algorithm="ball_tree"),
        cluster.KMeans(2, random_state=0),
        pipeline.make_pipeline(
            preprocessing.FunctionTransformer(np.log1p),
            preprocessing.StandardScaler(),
            svm.SVC(random_state=0),
        ),
    ]
    texts = [f"row {round(100 * cell)}" for cell in data[:, 0]]
    return [*(model.fit(data, target) for model in models), TfidfVectorizer().fit(texts)]


@pytest.mark.slow
def test_equal_fits_agree_between_processes_and_others_do_not():
    env = {**os.environ, "PYTHONHASHSEED": "7", "OMP_NUM_THREADS": "1"}
    theirs = subprocess.check_output([sys.executable, __file__], env=env, text=True).split()
    assert list(map(digest, fitted(DATA))) == theirs
    assert not set(map(digest, fitted(DATA**2))) & set(theirs)


def test_using_or_storing_a_model_does_not_change_it():
    for model in fitted(DATA):
        before = digest(model)
        assert len(model.predict(DATA) if hasattr(model, "predict") else model.idf_)
        assert digest(model) == digest(reloaded(model)) == before


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_torch():
    import torch

    def network(seed, tied=False):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(
            torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.nn.GRU(2, 2)
        )
        weight = model[0].weight
        model[1].weight = weight if tied else torch.nn.Parameter(weight.detach().clone())
        return model

    def samples():
        eye = torch.eye(2)
        return [
            *(eye, eye.double(), eye.bfloat16(), eye.bool(), eye.flatten(), eye[0, 0], eye[:0]),
            *(eye.clone().requires_grad_(), torch.nn.Parameter(eye), eye.to("meta"), eye * 1j),
            *((eye * 1j).conj(), eye.to_sparse(), (2 * eye).to_sparse(), eye.to_sparse_csr()),
            *(torch.quantize_per_tensor(eye, scale, 0, torch.qint8) for scale in (0.1, 0.2)),
            *(network(0), network(1), network(0).eval(), network(0, tied=True)),
            *(network(0).state_dict(), torch.optim.Adam(network(0).parameters())),
            *(torch.float32, torch.device("cpu"), torch.Size([1]), torch.relu, torch.Tensor.add),
        ]

    digests = list(map(digest, samples()))
    assert len(set(digests)) == len(digests)
    assert [digest(reloaded(value)) for value in samples()] == digests
    assert digest(torch.arange(6).reshape(2, 3).T[1:]) == digest(torch.tensor([[1, 4], [2, 5]]))

    trained = network(0)
    trained(torch.ones(1, 2))[0].sum().backward()
    assert digest(trained) != digest(network(0)) == digest(trained, stored=True)


if __name__ == "__main__":
    print(*map(digest, fitted(DATA)))
