from dataclasses import replace

import pytest

import ddpm_jax as ddpm
from ddpm_jax.config.loading import config_to_tables, flatten_tables, list_presets, parse_config
from ddpm_jax.config.policy import POLICIES, list_component_settings


@pytest.mark.parametrize("name", list_presets())
def test_preset_round_trips_through_toml_tables(name):
    config = ddpm.load_config(name)
    assert parse_config(flatten_tables(config_to_tables(config))) == config


@pytest.mark.parametrize("name", list_presets())
def test_preset_has_at_least_four_channels_per_group(name):
    config = ddpm.load_config(name)
    assert min(config.model.widths) >= 4 * config.model.groups


@pytest.mark.parametrize("bom", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_file_accepts_common_encodings(bom, newline, tmp_path):
    lines = [b'preset = "cifar10"', b"[train]", b"lr = 1", b"batch-size = 4", b"steps = 1e3"]
    (tmp_path / "custom.toml").write_bytes(bom + newline.join(lines))
    expected = ddpm.load_config("cifar10", train={"lr": 1.0, "batch_size": 4, "steps": 1000})
    assert ddpm.load_config(tmp_path / "custom.toml") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[train]\nbatchsize = 4", "'train.batchsize': did you mean 'train.batch_size'"),
        ("lr = 0.1", "did you mean train.lr"),
        ("[train]\nsteps = 1.5", "train.steps is 1.5"),
        ("[train]\nlr = nan", "train.lr is nan"),
        ("[train]\nmomentum = 1", "train.momentum is 1.0, but must be below 1"),
        ("[loss]\nlow_noise_share = 80", "low_noise_share is 80"),
        ("[diffusion]\nschedule = 'cos'", "'linear' or 'cosine'"),
        ("[diffusion]\nvariance = 'learned'", "hybrid or bound"),
        ("[train", "not valid TOML"),
    ],
)
def test_invalid_file_error_names_setting(text, message, tmp_path):
    (tmp_path / "custom.toml").write_text(text)
    with pytest.raises(ddpm.UserError, match=message):
        ddpm.load_config(tmp_path / "custom.toml")


def test_explicit_widths_adapt_preset_attention():
    model = ddpm.load_config("photos", model={"widths": [8, 24]}).model
    assert (model.attention, model.head_width, model.groups) == ((), 8, 8)


def test_explicit_attention_must_match_widths():
    with pytest.raises(ddpm.UserError, match="attention names"):
        ddpm.load_config("photos", model={"widths": [8, 24], "attention": [3]})


@pytest.mark.parametrize("preset", ["digits", "photos", "cifar10"])
def test_short_decay_shortens_preset_warmup(preset):
    train = ddpm.load_config(preset, train={"steps": 20, "decay_steps": 40}).train
    assert (train.warmup_steps, train.decay_steps) == (1, 40)


def test_explicit_decay_must_end_after_explicit_warmup():
    with pytest.raises(ddpm.UserError, match="decay_steps is 40, but must be greater than"):
        ddpm.load_config("digits", train={"warmup_steps": 50, "decay_steps": 40})


@pytest.mark.parametrize("preset", ["photos", "small_images", "cifar10_small", "cifar10_fast"])
def test_only_paper_presets_enable_flip(preset):
    assert not ddpm.load_config(preset).data.flip and ddpm.load_config("cifar10").data.flip


def test_replace_preserves_provenance():
    config = replace(ddpm.load_config("photos", train={"lr": 0.5}))
    assert (config.given, config.follows) == ({"train.lr"}, {"data", "length"})


def test_replace_marks_changed_settings_explicit():
    config = ddpm.load_config("photos")
    config = replace(config, seed=1, train=replace(config.train, lr=0.5))
    assert config.given == {"seed", "train.lr"}


def test_field_policy_overrides_section_policy():
    policies = [POLICIES[f"model.{name}"].on_resume for name in ("widths", "dropout", "dtype")]
    assert policies == ["immutable", "guarded", "mutable"]


def test_custom_data_does_not_override_validation_setting():
    overridden = list_component_settings("data")
    assert "data.source" in overridden and "data.validation" not in overridden
