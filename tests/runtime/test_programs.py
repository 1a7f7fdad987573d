import jax
from helpers import make_tiny_config

import ddpm_jax as ddpm
from ddpm_jax.training.setup import session
from ddpm_jax.training.setup.builders import ComponentOverrides
from ddpm_jax.training.setup.resolve import resolve_new_run


def test_loss_with_two_network_calls_has_no_naive_cpu_convolution(monkeypatch, key):
    """XLA emits a convolution that it has not canonicalised as a loop fusion, which is slow.

    Autodiff gives such a convolution for a strided layer, and for the narrow layer used here.
    """

    def compute_loss(model, examples):
        other = model.replace(params=jax.tree.map(lambda w: 2 * w, model.params))
        return ddpm.squared_error(model, examples) + ddpm.squared_error(other, examples)

    one_device = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda: one_device)
    passed, lowered = ComponentOverrides(loss=compute_loss), []
    assembly = resolve_new_run(make_tiny_config(), passed)
    with monkeypatch.context() as patch:  # The tests otherwise compile without these options.
        patch.setattr(
            type(jax.config),
            "values",
            jax.config.values | {"jax_disable_most_optimizations": False},
        )
        runner = session._create_runner(assembly, passed)
    monkeypatch.setattr(session, "compile_in_background", lowered.append)
    session._precompile_programs(assembly, runner)
    text = lowered[0].compile().as_text()
    assert " convolution(" in text and "wrapped_convolution" not in text
