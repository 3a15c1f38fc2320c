"""`python -m torchlogreg`, which is how torchrun starts an installed package."""

from torchlogreg.cli.main import main

if __name__ == "__main__":
    main()
