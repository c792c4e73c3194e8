"""The same as `transformer-jax train`."""

import sys

from transformer_jax.cli.app import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
