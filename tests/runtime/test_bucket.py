"""gs:// paths on an emulator. Each command is a subprocess whose environment points at it."""

import io
import itertools
import json
import signal

import numpy as np
import pytest
from bucket import Bucket
from helpers import make_uint8_images, write_rows_config_file
from PIL import Image
from processes import (
    ForkedProcess,
    spawn_cli,
    spawn_two_processes,
    wait_for_exit,
    wait_until,
)

from ddpm_jax.storage.png import encode_png

IMAGES = make_uint8_images(8, 8, 8)
SAMPLE_FLAGS = ("--num", 4, "--steps", 2, "--out")
COMMITTED_STEP_20 = "run/checkpoints/20/commit_success.txt"


@pytest.fixture
def bucket():
    with Bucket() as server:
        for index, image in enumerate(IMAGES):
            server.put(f"images/{index}.png", encode_png(Image.fromarray(image)))
        yield server
        server.shutdown()


def run_python(bucket, program):
    imports = "import ddpm_jax as ddpm, numpy as np\n"
    return wait_for_exit(ForkedProcess(imports + program, env=bucket.env))


@pytest.mark.parametrize("host_count", [1, 2])
def test_killed_run_resumes_and_samples_despite_server_errors(host_count, bucket, tmp_path):
    def start_processes(*arguments):
        if host_count == 1:
            return [spawn_cli(*arguments, env=bucket.env)]
        return spawn_two_processes(*arguments, envs=[bucket.env] * 2)

    bucket.put("run/", b"")  # The placeholder that the Cloud Console creates for a directory
    count = itertools.count(1)
    bucket.should_fail = lambda method, path: next(count) % 150 == 0
    settings = {"steps": 8, "checkpoint_every": 4, "milestone_every": 0}
    config = write_rows_config_file(tmp_path, "gs://bucket/rows.npy", train=settings)
    bucket.put("rows.npy", (tmp_path / "rows.npy").read_bytes())
    command = ("train", "--config", config, "--workdir", "gs://bucket/run")
    processes = start_processes(*command)
    wait_until(lambda: "run/checkpoints/4/commit_success.txt" in bucket.objects, processes[0])
    for process in processes:
        process.kill()
    for process in processes:
        wait_for_exit(process, -signal.SIGKILL)
    lease = json.loads(bucket.objects["run/.lock"][0])
    bucket.put("run/.lock", json.dumps(lease | {"seconds": 1}).encode())  # Shortens the wait.
    assert "Resuming at step 4" in "".join(map(wait_for_exit, start_processes(*command)))
    for process in start_processes("sample", "gs://bucket/run", *SAMPLE_FLAGS, "gs://bucket/a.npy"):
        wait_for_exit(process)
    assert bucket.objects["run/metrics.jsonl"][0].count(b"\n") == 8
    assert np.load(io.BytesIO(bucket.objects["a.npy"][0])).shape == (4, 2)
    assert not any(".partial" in name or ".lock" in name for name in bucket.objects)


def test_exports_and_data_are_read_from_bucket(bucket, saved_unet):
    np.save(file := io.BytesIO(), IMAGES)
    bucket.put("x.npy", file.getvalue())
    program = f"""
model = ddpm.load({str(saved_unet)!r})
ddpm.export(model, "gs://bucket/pipeline")
x = np.ones((1, 8, 8, 1), "float32")
np.testing.assert_array_equal(ddpm.load("gs://bucket/pipeline")(x, 5), model(x, 5))
images, array = (ddpm.load_dataset(f"gs://bucket/{{n}}", channels=1) for n in ("images", "x.npy"))
np.testing.assert_array_equal(images[:], array[:])
print(array[:].sum())
"""
    assert run_python(bucket, program).split()[-1] == str(IMAGES.sum())


def test_small_write_takes_one_request(bucket):
    run_python(
        bucket,
        "from ddpm_jax.runtime.atomic_io import write_atomically as write\n"
        "write('gs://bucket/a', 'b')",
    )
    # The two reads, for the bucket's existence and its location type, happen once per process.
    assert [method for method, _ in bucket.requests] == ["GET", "GET", "POST"]


def test_missing_bucket_is_named_in_error(bucket):
    process = spawn_cli("train", "--workdir", "gs://buckit/run", env=bucket.env)
    assert "gs://buckit does not exist" in wait_for_exit(process, 1)


def test_second_job_in_same_workdir_is_rejected(bucket, tmp_path):
    program = f"""
import pytest
from ddpm_jax.runtime import leases
from ddpm_jax.storage.run_directory import RunDirectory
leases.RENEWAL_SECONDS = 0.1
config = ddpm.load_config({str(write_rows_config_file(tmp_path))!r})
run = RunDirectory("gs://bucket/run")
with run.acquire_lock(), pytest.raises(ddpm.UserError, match="Another process"):
    ddpm.train(config, "gs://bucket/run")
"""
    run_python(bucket, program)
    assert not any(name.startswith("run/") for name in bucket.objects)


def test_job_that_loses_its_lease_stops_writing(bucket, tmp_path):
    settings = {"steps": 10**6, "checkpoint_every": 20, "milestone_every": 0}
    program = f"""
from ddpm_jax.cli.main import main
from ddpm_jax.runtime import leases
leases.LEASE_SECONDS = 0  # Every write finds the lease overdue, as after a long suspension.
config = {str(write_rows_config_file(tmp_path, train=settings))!r}
main(["train", "--config", config, "--workdir", "gs://bucket/run"])
"""
    process = ForkedProcess(program, env=bucket.env)
    objects_at_takeover = {}

    def take_over_between_writes(method, path):
        is_lease_read = method == "GET" and ".lock" in path
        if is_lease_read and not objects_at_takeover and COMMITTED_STEP_20 in bucket.objects:
            bucket.put("run/.lock", b"another job")
            objects_at_takeover.update(bucket.objects)

    bucket.should_fail = take_over_between_writes
    assert "lease on gs://bucket/run was lost" in wait_for_exit(process, 1).splitlines()[-1]
    assert bucket.objects == objects_at_takeover


def test_zonal_bucket_is_read_but_never_written(bucket, tmp_path):
    bucket.location_type = "zone"
    program = f"""
import pytest
from ddpm_jax.runtime.atomic_io import write_atomically
assert len(ddpm.load_dataset("gs://bucket/images")) == {len(IMAGES)}
with pytest.raises(ddpm.UserError, match="gs://bucket is a zonal"):
    ddpm.train(ddpm.load_config({str(write_rows_config_file(tmp_path))!r}), "gs://bucket/run")
with pytest.raises(ddpm.UserError, match="gs://bucket is a zonal"):
    write_atomically("gs://bucket/a", "b")
"""
    run_python(bucket, program)
    assert {method for method, _ in bucket.requests} == {"GET"}


def test_bucket_root_can_be_locked(bucket):
    program = """
from ddpm_jax.runtime import atomic_io, paths
with atomic_io.acquire_sibling_lock(paths.as_path("gs://bucket")):
    atomic_io.write_atomically("gs://bucket/a", "b")
"""
    run_python(bucket, program)
    assert bucket.objects["a"][0] == b"b"
