"""Each family's NumPy link and starting point, against its torch head and closed forms."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from torchlogreg.model.heads import OrdinalHead, SigmoidHead, SoftmaxHead

HEADS = {
    "binary": SigmoidHead(1),
    "one-vs-rest": SigmoidHead(1, 4),
    "multilabel": SigmoidHead(1, 2, multilabel=True),
    "softmax": SoftmaxHead(1, 4),
    "ordinal": OrdinalHead(1, 3),
}


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_numpy_link_matches_the_head_in_both_tails(head):
    scores = np.array([-600, -40, -1, 0, 2, 40, 600])[:, None]
    logits = scores - np.arange(head.out_features) * 0.7
    expected = head.compute_probabilities(torch.from_numpy(logits)).numpy()
    assert expected.shape == (len(scores), head.class_count)
    np.testing.assert_allclose(head.family.compute_probabilities(logits), expected, rtol=1e-12)


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_null_bias_reproduces_the_class_fractions(head):
    fractions = np.random.default_rng(0).dirichlet(np.ones(head.class_count))
    bias = head.family.compute_null_bias(fractions)
    np.testing.assert_allclose(head.family.compute_probabilities(bias), fractions, rtol=1e-12)


def test_families_and_datasets_do_not_import_torch():
    modules = "torchlogreg.model.families, torchlogreg.matrix.dataset"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
