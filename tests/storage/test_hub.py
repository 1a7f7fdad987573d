"""Hub ids, revisions and error messages, against a mock of the Hub on loopback."""

import hashlib
import json
import re
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from helpers import assert_identical, make_random_model, write_config_file
from huggingface_hub import constants

import ddpm_jax as ddpm
from ddpm_jax.cli import train
from ddpm_jax.interop.hub import parse_hub_id
from ddpm_jax.storage.model_io import open_model_directory

MODELS = {"main": make_random_model(seed=0), "v1.0": make_random_model(seed=1)}
MODELS["refs/pr/1"] = make_random_model(seed=2)
ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


def compute_commit_hash(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class HubHandler(BaseHTTPRequestHandler):
    """user/model and user/gated hold the same files. Like the Hub, it lists a gated repository."""

    def do_GET(self):
        repository, action, revision, name = ROUTE.fullmatch(urlsplit(self.path).path).groups()
        revision = unquote(revision or "main")
        commit = revision if revision in self.server.commits else compute_commit_hash(revision)
        files = self.server.commits.get(commit)
        if repository not in ("user/model", "user/gated"):
            self.send_reply(401, {"X-Error-Code": "RepoNotFound"})
        elif files is None:
            self.send_reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif action == "tree":
            entries = [
                {"type": "file", "path": path, "size": len(content), "oid": commit}
                for path, content in files.items()
            ]
            self.send_reply(200, {}, json.dumps(entries).encode())
        elif action != "resolve":
            self.send_reply(200, {}, json.dumps({"id": repository, "sha": commit}).encode())
        elif repository == "user/gated":
            self.send_reply(401, {"X-Error-Code": "GatedRepo"})
        else:
            self.server.requested_files.add(name)
            etag = hashlib.sha1(files[name]).hexdigest()
            self.send_reply(200, {"X-Repo-Commit": commit, "ETag": etag}, files[name])

    do_HEAD = do_GET

    def send_reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        return


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.commits, server.requested_files = {}, set()
        for revision, model in MODELS.items():
            directory = tmp_path / "hub" / revision
            ddpm.export(model, directory)
            server.commits[compute_commit_hash(revision)] = {
                str(path.relative_to(directory)): path.read_bytes()
                for path in directory.rglob("[!.]*.*")
            }
        endpoint = "http://{}:{}".format(*server.server_address)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("suffix", "revision"),
    [
        ("", "main"),
        ("@v1.0", "v1.0"),
        ("@refs/pr/1", "refs/pr/1"),
        (f"@{compute_commit_hash('v1.0')}", "v1.0"),
    ],
)
def test_load_downloads_requested_revision(suffix, revision, hub):
    assert_identical(ddpm.load(f"user/model{suffix}"), MODELS[revision])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("user/gated", "user/gated is gated. Request access"),
        ("user/modle", "Check the spelling"),
        ("user/model@v2", "has no revision 'v2'"),
        ("user/mo--del", "user/mo--del could not be downloaded"),
    ],
)
def test_download_error_names_its_cause(name, expected, hub, run_cli_expecting_error):
    assert expected in run_cli_expecting_error("sample", name)


def test_unsupported_pipeline_is_rejected_before_its_weights_are_downloaded(hub):
    index = json.dumps({"_class_name": "FluxPipeline"}).encode()
    hub.commits[compute_commit_hash("main")]["model_index.json"] = index
    with pytest.raises(ddpm.UserError, match="user/model is a pipeline of class FluxPipeline"):
        ddpm.load("user/model")
    assert all(name.endswith(".json") for name in hub.requested_files)


@pytest.mark.one_device
def test_init_from_stores_revision(hub, cli, tmp_path):
    config = write_config_file(tmp_path, train={"steps": 1})
    cli("train", "--config", config, "--train.init-from", "user/model@v1.0", "--workdir", "run")
    stored = tomllib.loads(Path("run/config.toml").read_text())
    assert stored["train"]["init_from"] == "user/model@v1.0"


def test_default_workdir_includes_revision():
    options = train._get_flag_defaults(["--train.init-from", "user/model@refs/pr/1"])
    assert options.workdir == "runs/digits-from-model@refs-pr-1"


@pytest.mark.parametrize(
    "name", ["runs/dgits@v1", "local/model@a/b", "a/b/c", "a/b@", "a/b@c/../d"]
)
def test_local_path_is_not_parsed_as_hub_id(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("local").mkdir()
    assert parse_hub_id(name) is None


@pytest.fixture(scope="module")
def exported_files(trained, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    ddpm.export(trained, directory, format="ddpm-jax", repository="user/model")
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def hub_with_export(hub, exported_files):
    hub.commits[compute_commit_hash("main")] = exported_files | {"model.py": b"raise SystemExit"}
    return hub


def test_code_in_model_card_loads_export(hub_with_export, exported_files, trained):
    names = {}
    exec(re.search(r"```python\n(.*?)```", exported_files["README.md"].decode(), re.S)[1], names)
    assert_identical(names["model"], ddpm.load(trained))
    assert names["samples"].shape == (4, 8, 8, 1)


def test_only_model_files_are_downloaded(hub_with_export):
    ddpm.load("user/model")
    assert not {"model.py", "README.md", "samples.png"} & hub_with_export.requested_files


def test_downloaded_export_loads_offline(hub_with_export, monkeypatch, trained):
    ddpm.load("user/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_identical(ddpm.load("user/model"), ddpm.load(trained))


def test_downloaded_pipeline_loads_offline(hub, monkeypatch):
    ddpm.load("user/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_identical(ddpm.load("user/model"), MODELS["main"])


def test_hub_id_gives_data_spec_of_export(hub_with_export, trained):
    actual, expected = (open_model_directory(s).read_record() for s in ("user/model", trained))
    assert actual["dataset"]["spec"] == expected["dataset"]["spec"]


def test_sample_takes_hub_id_of_export(hub_with_export, cli, trained):
    for model, out in (("user/model", "a.npy"), (trained, "b.npy")):
        cli("sample", model, "--num", 4, "--steps", 2, "--out", out)
    assert Path("a.npy").read_bytes() == Path("b.npy").read_bytes()


def test_init_from_takes_hub_id_of_export(hub_with_export, cli, trained, tmp_path):
    config = write_config_file(tmp_path, train={"steps": 1})
    cli("train", "--config", config, "--train.init-from", "user/model", "--workdir", "run")
    assert ddpm.load("run").schedule == ddpm.load(trained).schedule
