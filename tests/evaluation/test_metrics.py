import hashlib
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import compute_relative_error, make_normal_array, make_uint8_images
from sklearn.neighbors import NearestNeighbors

import ddpm_jax as ddpm
from ddpm_jax.evaluation import inception_weights, statistics
from ddpm_jax.evaluation.features import PIXELS, FeatureExtractor

# torch-fidelity imports torchvision for its data sets, which are not used here.
MOCKED_MODULES = (
    "torchvision",
    "torchvision.datasets",
    "torchvision.transforms",
    "torchvision.transforms.functional",
)
sys.modules.update(
    dict.fromkeys(MOCKED_MODULES, mock.MagicMock(CIFAR10=object, CIFAR100=object, STL10=object))
)
from torch_fidelity import metric_fid, metric_isc, metric_kid, metric_prc  # noqa: E402
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3  # noqa: E402

for name in MOCKED_MODULES:
    del sys.modules[name]


def compute_vector_statistics(vectors, logits=None):
    index_images = np.arange(len(vectors), dtype=np.uint8).reshape(-1, 1, 1, 1)
    logits = vectors if logits is None else logits
    return ddpm.feature_statistics(
        index_images, lambda indices: (vectors[indices.ravel()], logits[indices.ravel()])
    )


def assert_metrics_match(actual, reference):
    """Compares two sets' `FeatureStatistics` with torch-fidelity's `(features, logits)`."""
    (a, logits), (b, _) = reference
    # FID is the same in any orthonormal basis of the features' span, and much faster in it.
    basis = torch.linalg.qr(torch.cat([a, b]).double().T).Q
    fid = metric_fid.fid_statistics_to_metric(
        *(metric_fid.fid_features_to_statistics(x.double() @ basis) for x in (a, b)), False
    )
    kid = metric_kid.kid_features_to_metric(
        a.double(), b.double(), kid_subset_size=len(a) // 2, verbose=False
    )
    score = metric_isc.isc_features_to_metric(logits, splits=2)
    assert ddpm.fid(*actual) == pytest.approx(*fid.values(), rel=1e-3)
    assert ddpm.kid(*actual, subset_size=len(a) // 2) == pytest.approx(
        tuple(kid.values()), rel=1e-3
    )
    assert ddpm.inception_score(actual[0], 2).value == pytest.approx(
        score["inception_score_mean"], rel=1e-3
    )


@pytest.fixture(scope="module")
def inception(tmp_path_factory):
    """Returns torch-fidelity's network with random weights, the weights file and its checksum."""
    with (
        mock.patch("torch.load"),
        mock.patch.object(FeatureExtractorInceptionV3, "load_state_dict"),
    ):
        network = FeatureExtractorInceptionV3("", ["2048", "logits_unbiased"], "unread")
    torch.manual_seed(0)
    for name, weight in network.state_dict().items():
        if weight.ndim > 1:
            torch.nn.init.kaiming_normal_(weight)
        elif weight.ndim:
            weight.uniform_(*((0.8, 1.2) if name.endswith(("var", "weight")) else (-0.1, 0.1)))
    path = tmp_path_factory.mktemp("inception") / "weights.pth"
    torch.save(network.state_dict(), path, _use_new_zipfile_serialization=False)
    return network.eval(), path, hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.one_device
@pytest.mark.optimized
def test_inception_metrics_match_torch_fidelity(inception, monkeypatch):
    monkeypatch.setattr("ddpm_jax.evaluation.features.IMAGES_PER_DEVICE", {"cpu": 1})
    network, path, sha256 = inception
    features = ddpm.inception_features(path, sha256)
    sets = [
        make_uint8_images(4, 32, 40, 3) >> np.arange(4, dtype=np.uint8).reshape(4, 1, 1, 1),
        make_uint8_images(4, 32, 40, 3, seed=1),
    ]
    actual = [ddpm.feature_statistics(images, features) for images in sets]
    reference = [network(torch.tensor(images).permute(0, 3, 1, 2)) for images in sets]
    assert compute_relative_error(actual[0].features, reference[0][0].numpy()) < 1e-4
    assert compute_relative_error(actual[0].logits, reference[0][1].numpy()) < 1e-4
    assert_metrics_match(actual, reference)


def test_full_rank_metrics_match_torch_fidelity():
    sets = [
        make_normal_array(200, 16),
        0.2 + make_normal_array(250, 16, seed=1) @ make_normal_array(16, 16, seed=2) / 3,
    ]
    assert_metrics_match(
        [compute_vector_statistics(x) for x in sets], [(torch.tensor(x),) * 2 for x in sets]
    )


def test_fid_of_affine_transform_matches_closed_form():
    x = make_normal_array(200, 16)
    expected = np.sum((x.mean(0) + 3) ** 2) + x.var(0, ddof=1).sum()
    assert ddpm.fid(
        compute_vector_statistics(x), compute_vector_statistics(2 * x + 3)
    ) == pytest.approx(expected)


def test_fid_is_independent_of_batch_size():
    images, other = (
        make_uint8_images(32, 8, 8, 3),
        ddpm.feature_statistics(make_uint8_images(10, 8, 8, 3, seed=1), PIXELS),
    )
    one, sixteen = (ddpm.feature_statistics(iter(np.split(images, n)), PIXELS) for n in (32, 2))
    assert ddpm.fid(one, other) == pytest.approx(ddpm.fid(sixteen, other), rel=1e-6)


def test_fid_of_identical_sets_is_zero():
    rank_deficient = ddpm.feature_statistics(make_uint8_images(10, 8, 8, 3, seed=1), PIXELS)
    assert 0 <= ddpm.fid(rank_deficient, rank_deficient) < 1e-3 and rank_deficient.num == 10


def test_covariance_includes_unretained_features(monkeypatch):
    monkeypatch.setattr(statistics, "MAX_RETAINED_FEATURES", 10)
    images = make_uint8_images(28, 2, 2, 1)
    actual = ddpm.feature_statistics(iter(np.split(images, 7)), PIXELS, 28)
    np.testing.assert_array_equal(actual.features, PIXELS(images[::3]))
    np.testing.assert_allclose(actual.covariance, np.cov(PIXELS(images).T), atol=1e-9)


def test_reference_cache_key_covers_all_inputs(tmp_path):
    calls = []

    def count_calls(size=8, weights="a"):
        features = FeatureExtractor(
            lambda images: calls.append(1) or PIXELS(images), "counted", weights
        )
        statistics.compute_reference_statistics(
            ddpm.load_dataset(tmp_path / "x.npy", image_size=size), features
        )
        return len(calls)

    np.save(tmp_path / "x.npy", make_uint8_images(5, 8, 8))
    assert [count_calls(), count_calls(), count_calls(size=4), count_calls(weights="b")] == [
        1,
        1,
        2,
        3,
    ]
    np.save(tmp_path / "x.npy", make_uint8_images(5, 8, 8, seed=1))
    assert count_calls() == 4


def test_download_is_verified_before_caching(inception, monkeypatch, tmp_path):
    _, path, sha256 = inception
    monkeypatch.setattr(inception_weights, "URL", path.as_uri())
    monkeypatch.setenv("DDPM_JAX_CACHE", str(tmp_path))
    with pytest.raises(ddpm.UserError, match="SHA-256"):
        ddpm.inception_features()
    assert not list(tmp_path.glob("weights/*"))
    assert "other weights" in ddpm.inception_features(sha256=sha256).name
    monkeypatch.setattr(inception_weights, "URL", (tmp_path / "gone").as_uri())
    assert "other weights" in ddpm.inception_features(sha256=sha256).name


def test_nearest_neighbours_match_scikit_learn():
    samples, images = make_uint8_images(3, 4, 4, 1), make_uint8_images(2500, 4, 4, 1, seed=1)
    search = NearestNeighbors().fit(np.float64(images.reshape(-1, 16)))
    distances, indices = search.kneighbors(np.float64(samples.reshape(-1, 16)))
    actual_indices, actual = ddpm.nearest_neighbours(samples, images)
    np.testing.assert_array_equal(actual_indices, indices)
    np.testing.assert_allclose(actual, distances / 4)


def test_precision_and_recall_match_torch_fidelity():
    samples, real = 0.7 * make_normal_array(250, 6) + 0.3, make_normal_array(250, 6, seed=1)
    expected = metric_prc.calculate_precision_recall_full(torch.tensor(samples), torch.tensor(real))
    assert ddpm.precision_and_recall(
        compute_vector_statistics(samples), compute_vector_statistics(real)
    ) == pytest.approx(expected)
    assert expected[0] > expected[1] + 0.1
