from transformer_jax.cli.app import main

main()
