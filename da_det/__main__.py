"""`python -m da_det` is the `da-det` command."""

from da_det.cli import main

if __name__ == "__main__":
    main()
