from ddpm_jax.cli.main import main

main()
