"""Trains a model. Equivalent to `ddpm-jax train`."""

import sys

from ddpm_jax.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
