"""The DINOv2 sizes, and the notes on scores that differ from published ones."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from helpers import compute_relative_error, make_normal_array, make_uint8_images

import ddpm_jax as ddpm
from ddpm_jax.evaluation import dinov2, features
from ddpm_jax.evaluation.statistics import compute_reference_statistics


def save_random_dinov2(directory, seed=0, **settings):
    torch.manual_seed(seed)
    shape = {"hidden_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1, "image_size": 42}
    network = transformers.Dinov2Model(transformers.Dinov2Config(**shape | settings)).eval()
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    network.save_pretrained(directory)
    return network


@pytest.fixture
def repositories(tmp_path, monkeypatch):
    """Replaces each DINOv2 repository with a small random network. Returns the requested ids."""
    requested = []

    def download_files(hub_id, patterns):
        requested.append(str(hub_id))
        save_random_dinov2(tmp_path / str(hub_id), seed=sum(str(hub_id).encode()))
        return tmp_path / str(hub_id)

    monkeypatch.setattr(dinov2, "download_files", download_files)
    monkeypatch.setattr(features, "IMAGES_PER_DEVICE", {"cpu": 1})
    return requested


@pytest.mark.parametrize("use_swiglu_ffn", [False, True])
def test_class_token_matches_transformers(use_swiglu_ffn, tmp_path):
    shape = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
    network = save_random_dinov2(tmp_path, use_swiglu_ffn=use_swiglu_ffn, **shape)
    weights, x = (
        safetensors.numpy.load_file(tmp_path / dinov2.WEIGHTS_FILE),
        make_normal_array(2, 28, 28, 3),
    )
    with torch.no_grad():
        expected = network(torch.tensor(x).permute(0, 3, 1, 2)).pooler_output.numpy()
    assert compute_relative_error(jax.jit(dinov2.compute_class_token)(weights, x), expected) < 1e-4


def test_cached_statistics_are_not_shared_between_sizes(repositories):
    dataset = ddpm.load_dataset(make_uint8_images(4, 8, 8, 3))
    small, base = (
        compute_reference_statistics(dataset, ddpm.dinov2_features(14, size))
        for size in ("small", "base")
    )
    assert not np.allclose(small.mean, base.mean)


def test_unknown_size_is_rejected_before_any_download(repositories):
    with pytest.raises(ddpm.UserError, match="did you mean 'large'"):
        ddpm.dinov2_features(size="larg")
    assert not repositories


@pytest.mark.parametrize(
    ("name", "size", "metrics_with_note"),
    [
        ("dinov2", "small", {"fid": "ViT-L/14", "kid": "ViT-L/14", "recall": "VGG-16"}),
        ("dinov2-large", "large", {"recall": "VGG-16"}),
    ],
)
def test_evaluate_labels_incomparable_scores(name, size, metrics_with_note, repositories, cli):
    np.save("samples.npy", make_uint8_images(8, 8, 8, 3))
    np.save("real.npy", make_uint8_images(8, 8, 8, 3, seed=1))
    flags = f"--features {name} --metrics fid kid recall --out scores.json"
    output = cli("evaluate", "samples.npy", "--data.source", "real.npy", *flags.split())
    scores = json.loads(Path("scores.json").read_text())
    assert repositories == [f"facebook/dinov2-{size}"]
    notes = {metric: score["note"] for metric, score in scores.items() if "note" in score}
    assert notes.keys() == metrics_with_note.keys()
    for metric, note in notes.items():
        assert metrics_with_note[metric] in note and note in output


def test_large_dinov2_at_another_resolution_is_labelled(repositories):
    assert "224 px" in ddpm.dinov2_features(112, "large").format_caveat("fid")


def test_standard_inception_is_labelled_only_for_precision_and_recall(monkeypatch):
    monkeypatch.setattr(features, "load_inception_params", lambda *_: {})
    inception, metrics = ddpm.inception_features(), ("fid", "is", "kid", "precision", "recall")
    assert list(filter(inception.format_caveat, metrics)) == ["precision", "recall"]
