"""Generates samples. Equivalent to `ddpm-jax sample`."""

import sys

from ddpm_jax.cli.main import main

if __name__ == "__main__":
    main(["sample", *sys.argv[1:]])
