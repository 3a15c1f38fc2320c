import pickle

import numpy as np
import pytest
import torch
from device_cases import generate_dataset
from numpy.testing import assert_allclose, assert_array_equal

from torchlogreg import LogisticRegression, LogisticRegressionCV
from torchlogreg.errors import InputError

pytestmark = pytest.mark.usefixtures("gpu")


def generate_arrays(classes=2, storage="dense"):
    data = generate_dataset(storage, classes)
    X = data.inputs.dense if storage == "dense" else data.inputs.sparse.to_scipy()
    return X, data.target


def move_to_gpu(*values):
    return (torch.tensor(value, device="cuda") for value in values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16, torch.bool])
def test_tensors_of_any_dtype_and_stride_are_not_modified(dtype):
    X, y = generate_arrays(3)
    inputs = torch.tensor(3 * X.T.clip(0), device="cuda").to(dtype).T
    X, before = inputs.double().cpu().numpy(), inputs.clone()
    actual = LogisticRegression().fit(inputs, *move_to_gpu(y, np.ones(len(y))))
    expected = LogisticRegression(device="cpu").fit(X, y)
    assert_allclose(actual.predict_proba(inputs).cpu(), expected.predict_proba(X), atol=1e-6)
    assert actual.score(inputs, *move_to_gpu(y)) == expected.score(X, y)
    assert inputs.equal(before)


def test_sparse_tensor_matches_scipy_input():
    X, y = generate_arrays(storage="sparse")
    inputs = torch.tensor(X.toarray()).to_sparse().to("cuda")
    actual, expected = (
        LogisticRegression(device="cuda").fit(inputs, y),
        LogisticRegression().fit(X, y),
    )
    assert_allclose(actual.predict_proba(inputs).cpu(), expected.predict_proba(X), atol=1e-7)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_cuda_tensor_gives_a_cuda_tensor(classes):
    X, y = generate_arrays(classes)
    model = LogisticRegression().fit(X, 10 * y)
    for method in model.predict, model.predict_proba, model.decision_function:
        actual, expected = map(method, (*move_to_gpu(X), X))
        assert actual.is_cuda and isinstance(expected, np.ndarray)
        assert_allclose(actual.cpu(), expected, atol=1e-12)


@pytest.mark.parametrize("scoring", ["auto", "balanced_accuracy", "roc_auc", "f1"])
def test_folds_are_scored_as_on_the_cpu(scoring):
    X, y = generate_arrays()
    actual, expected = (
        LogisticRegressionCV(Cs=[0.1], cv=2, scoring=scoring).fit(*inputs)
        for inputs in (move_to_gpu(X, y), (X, y))
    )
    assert_allclose(actual.scores_, expected.scores_, atol=1e-6)


def test_models_move_between_devices():
    X, y = generate_arrays(3)
    (inputs,) = move_to_gpu(X)
    model = pickle.loads(pickle.dumps(LogisticRegression(warm_start=True).fit(inputs, y)))
    module, expected = model.module_.to("cuda"), model.predict_proba(X)
    assert_allclose(module.predict_proba(inputs).detach().cpu(), expected, atol=1e-12)
    assert_array_equal(module.predict(inputs).cpu(), model.predict(X))
    assert_allclose(model.set_params(device="cpu").fit(inputs, y).predict_proba(X), expected, 1e-7)


@pytest.mark.parametrize(
    "classes, storage, settings",
    [
        (2, "dense", {"C": np.inf, "covariance": "cluster"}),
        (2, "sparse", {"C": np.inf, "intervals": "profile"}),
        (3, "dense", {"C": np.inf, "covariance": "robust"}),
        (3, "dense", {"C": np.inf, "multi_class": "ovr"}),
        (2, "dense", {"firth": True, "intervals": "wald"}),
    ],
)
def test_summary_matches_the_cpu(classes, storage, settings):
    X, y = generate_arrays(classes, storage)
    X = X[:, :2].copy()
    inputs, groups = X if storage == "sparse" else next(move_to_gpu(X)), np.arange(len(y)) % 30
    actual = LogisticRegression(device="cuda", **settings).fit(inputs, y, groups=groups)
    expected = LogisticRegression(device="cpu", **settings).fit(X, y, groups=groups)
    assert str(actual.summary()) == str(expected.summary())


@pytest.mark.filterwarnings("ignore")
def test_separation_is_detected():
    X, y = generate_arrays()
    X = np.column_stack([X[:, 0], (y == 1) & (X[:, 1] > 0)])
    actual, expected = (LogisticRegression(C=np.inf).fit(x, y) for x in (*move_to_gpu(X), X))
    assert actual.status_ == expected.status_ != "converged"
    assert_allclose(actual.coef_[0, 0], expected.coef_[0, 0], rtol=1e-4)


@pytest.mark.parametrize("refit", [True, False])
def test_cross_validated_coefficients_match_the_cpu(refit):
    X, y = generate_arrays()
    actual, expected = (
        LogisticRegressionCV(Cs=[0.1, 10], cv=2, refit=refit).fit(*inputs)
        for inputs in (move_to_gpu(X, y), (X, y))
    )
    assert_allclose(actual.coef_, expected.coef_, atol=1e-4)


def test_trials_offsets_and_a_tuned_threshold():
    X, y = generate_arrays()
    actual, expected = (
        LogisticRegression(threshold="f1").fit(x, 2 * events, trials=3, offset=offset)
        for x, events, offset in (move_to_gpu(X, y, X[:, 0]), (X, y, X[:, 0]))
    )
    assert_allclose(actual.coef_, expected.coef_, atol=1e-6)
    assert_allclose(actual.threshold_, expected.threshold_, atol=1e-6)


def test_invalid_device_and_nan_raise_input_errors():
    X, y = generate_arrays()
    with pytest.raises(InputError, match="no device cuda:99"):
        LogisticRegression(device="cuda:99").fit(X, y)
    X[3, 2] = np.nan
    with pytest.raises(InputError, match="first in column 2"):
        LogisticRegression().fit(*move_to_gpu(X, y))
