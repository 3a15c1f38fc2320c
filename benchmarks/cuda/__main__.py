"""Time fits on a GPU. `--device cpu --size 0.002` runs the same code where there is none."""

import argparse
import os
from importlib import import_module

_TABLES = {"race": "run_race", "host_data": "run_host_data_fits"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--size", type=float, default=1.0, help="share of the full number of rows")
    parser.add_argument("--tables", nargs="+", default=list(_TABLES), choices=list(_TABLES))
    arguments = parser.parse_args()
    # scikit-learn's array API needs this before SciPy is imported.
    os.environ["SCIPY_ARRAY_API"] = "1"
    import sklearn
    import torch

    if arguments.device == "cuda" and not torch.cuda.is_available():
        print(f"torch {torch.__version__} finds no CUDA device, so nothing was timed.")
        return
    name = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU"
    versions = f"torch {torch.__version__}, scikit-learn {sklearn.__version__}"
    print(f"{name}, {versions}, {torch.get_num_threads()} CPU threads\n")
    for module in arguments.tables:
        run_table = getattr(import_module(f"benchmarks.cuda.{module}"), _TABLES[module])
        print(run_table(arguments.device, arguments.size), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
