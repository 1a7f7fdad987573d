import io
import logging
import os
import sys

import pytest

from ddpm_jax.runtime.progress import create_progress_bar, log_message


@pytest.fixture
def logger(monkeypatch):
    """The package's logger, which is restored with the root logger's level after the test."""
    logger, root_level = logging.getLogger("ddpm_jax"), logging.root.level
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "filters", [])
    yield logger
    logger.setLevel(logging.NOTSET)
    logging.root.setLevel(root_level)


@pytest.fixture
def root_output():
    """Adds a root handler, as `logging.basicConfig()` does. absl calls that implicitly."""
    handler = logging.StreamHandler(io.StringIO())
    logging.root.addHandler(handler)
    yield handler.stream
    logging.root.removeHandler(handler)


def test_message_goes_to_stderr_by_default(root_output, capsys):
    log_message("100% done")
    assert (capsys.readouterr().err, root_output.getvalue()) == ("100% done\n", "")


def test_package_handler_receives_only_copy(logger, root_output, capsys):
    logger.addHandler(logging.StreamHandler(output := io.StringIO()))
    log_message("100% done")
    assert output.getvalue() == "100% done\n"
    assert capsys.readouterr().err == root_output.getvalue() == ""


@pytest.mark.parametrize("name", ["root", "ddpm_jax"])
def test_info_level_routes_message_to_root_handlers(name, logger, root_output, capsys):
    logging.getLogger(name).setLevel(logging.INFO)
    log_message("done")
    assert (capsys.readouterr().err, root_output.getvalue()) == ("", "done\n")


def test_logger_filter_drops_message(logger, capsys):
    logger.addFilter(lambda record: record.getMessage() != "dropped")
    log_message("dropped")
    log_message("shown")
    assert capsys.readouterr().err == "shown\n"


@pytest.mark.parametrize(("name", "level"), [("ddpm_jax", "WARNING"), ("root", "ERROR")])
def test_level_above_info_hides_messages_and_bars(name, level, logger, root_output, capsys):
    logging.getLogger(name).setLevel(level)
    log_message("done")
    with create_progress_bar("Training", 2, "step") as bar:
        bar.update(2)
    assert capsys.readouterr().err == root_output.getvalue() == ""


def test_messages_are_shown_after_cli_silences_libraries(cli, capsys):
    cli("cache")
    log_message("done")
    assert capsys.readouterr().err == "done\n"


def test_closed_stderr_pipe_raises_no_error(monkeypatch):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        log_message("done")
