"""Lets TFDS's stock Fashion-MNIST builder take its four archives from a local directory."""

import hashlib
import json
from pathlib import Path

SITECUSTOMIZE = """
import sys

if "prepare_tfds" in " ".join(sys.orig_argv):
    import json, socket
    import tensorflow_datasets as tfds

    def no_network(*arguments):
        raise RuntimeError("TFDS tried to download something.")

    socket.getaddrinfo = no_network
    builder, archives = tfds.builder_cls("fashion_mnist"), json.loads({archives!r})
    builder.url_infos = {{
        url: tfds.download.checksums.UrlInfo(filename=info.filename, **archives[info.filename])
        for url, info in builder.url_infos.items()
    }}
    tfds.image_classification.mnist._TRAIN_EXAMPLES = {train}
    tfds.image_classification.mnist._TEST_EXAMPLES = {test}
"""


def offline_path(data_dir: Path, archives: dict[str, bytes], train: int, test: int) -> Path:
    """Returns a PYTHONPATH directory that gives the builder the checksums of `archives`."""
    manual, hook = data_dir / "downloads" / "manual", data_dir / "hook"
    manual.mkdir(parents=True)
    hook.mkdir()
    infos = {}
    for name, content in archives.items():
        (manual / name).write_bytes(content)
        infos[name] = {"size": len(content), "checksum": hashlib.sha256(content).hexdigest()}
    code = SITECUSTOMIZE.format(archives=json.dumps(infos), train=train, test=test)
    (hook / "sitecustomize.py").write_text(code)
    return hook
