"""The config schema, TOML loading, preset selection and the policy of each setting."""
