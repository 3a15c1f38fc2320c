"""What a user of pandas and scikit-learn writes to score a CSV with a saved pipeline.

Usage: python -m benchmarks.pandas_scoring MODEL INPUT OUTPUT
"""

import sys

import joblib
import numpy as np
import pandas as pd


def main(model, path, output):
    p = joblib.load(model).predict_proba(pd.read_csv(path))
    scores = {"prediction": np.where(p[:, 1] > 0.5, "yes", "no"), "p_no": p[:, 0], "p_yes": p[:, 1]}
    pd.DataFrame(scores).to_csv(output, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
