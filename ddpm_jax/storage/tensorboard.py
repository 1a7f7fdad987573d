"""Writes TensorBoard event files."""

import io
import time

from etils import epath
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from ddpm_jax.runtime.atomic_io import append_new_bytes

MAX_FILE_BYTES = 2**20


class EventFile:
    def __init__(self, first_step: int) -> None:
        self._start_file()
        # Makes TensorBoard discard the events that an interrupted run logged after `first_step`.
        self._add_event(step=first_step + 1, session_log={"status": "START"})

    def add_scalars(self, step: int, values: dict[str, float]) -> None:
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._add_event(step=step, summary={"value": scalars})

    def add_image(self, step: int, size: tuple[int, int], png: bytes) -> None:
        fields = {"width": size[0], "height": size[1], "encoded_image_string": png}
        self._add_event(step=step, summary={"value": [{"tag": "samples", "image": fields}]})

    def flush(self, directory: epath.Path) -> None:
        append_new_bytes(directory / self._name, self._records.getvalue())
        if self._records.tell() > MAX_FILE_BYTES:  # Each flush to a bucket uploads the full file.
            self._start_file()

    def _start_file(self) -> None:
        self._name = f"events.out.tfevents.{time.time():.6f}"
        self._records = io.BytesIO()
        self._add_event(file_version="brain.Event:2")

    def _add_event(self, **fields: object) -> None:
        event = Event(wall_time=time.time(), **fields)
        RecordWriter(self._records).write(event.SerializeToString())
