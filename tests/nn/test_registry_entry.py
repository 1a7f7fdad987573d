"""A new built-in network needs only a class and a registry entry."""

import flax.linen as nn
import pytest

import ddpm_jax as ddpm
from ddpm_jax.diffusion.model_factory import get_param_shapes
from ddpm_jax.nn.layers import Dense
from ddpm_jax.nn.network import INPUT_LAYER, OUTPUT_LAYER, Network
from ddpm_jax.nn.registry import NETWORKS, TRANSFORMER_SETTINGS, NetworkEntry
from ddpm_jax.training.setup.builders import build_recipe
from ddpm_jax.training.sharding import infer_state_shapes


class TwoLayers(Network):
    @staticmethod
    def is_hidden_kernel(path, weight):
        return path == f"{INPUT_LAYER}/kernel"

    @nn.nowrap
    def predict(self, x, embedding, dropout_keys):
        return Dense(self.out_channels, name=OUTPUT_LAYER)(Dense(8, name=INPUT_LAYER)(x))


@pytest.fixture
def model(monkeypatch):
    entry = NetworkEntry(f"{__name__}:TwoLayers", TRANSFORMER_SETTINGS)
    monkeypatch.setitem(NETWORKS, "two_layers", entry)
    config = ddpm.UNetConfig(architecture="two_layers")
    return ddpm.unet_model(None, ddpm.linear_schedule(), (4, 4, 1), config)


def test_entry_selects_its_network(model):
    assert get_param_shapes(model)[INPUT_LAYER]["kernel"].shape == (1, 8)


def test_network_selects_its_muon_kernels(model):
    recipe = build_recipe(ddpm.load_config(train={"optimizer": "muon"}), model)
    state = infer_state_shapes(recipe, model).optimizer
    assert state.mean.keys() - state.square.keys() == {f"{INPUT_LAYER}/kernel"}


def test_setting_of_another_architecture_is_rejected():
    config = ddpm.load_config(model={"architecture": "dit", "blocks": 3})
    model = ddpm.unet_model(None, ddpm.linear_schedule(), (8, 8, 1), config.model.unet)
    with pytest.raises(ddpm.UserError, match=r"model\.blocks has no effect: .* is dit"):
        build_recipe(config, model)
