import os
import threading
import time

import pytest

from kvpool.engine.lora_content import ExpectedLora
from kvpool.engine.weights import lora_files
from kvpool.engine.weights.lora_files import RankLoras
from kvpool.protocol.bypass import Bypass

WEIGHTS = "adapter_model.safetensors"


def an_hour_later():
    return time.time_ns() + 3600 * 10**9


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / WEIGHTS).write_text("old")
    return tmp_path


@pytest.fixture
def rank():
    return RankLoras(0, clock_ns=an_hour_later)


@pytest.fixture
def reads(monkeypatch):
    read, digest_file = [], lora_files.digest_file
    monkeypatch.setattr(lora_files, "digest_file", lambda path: read.append(path.name) or digest_file(path))
    return read


def load(rank, folder, *, meanwhile=lambda: None, settings="plain", **more):
    before = rank.look_at(folder)
    meanwhile()
    rank.note_load(1, "path", before, settings=settings, **more)
    (report,) = rank.take_reports()
    return report.content


def replace(file, text):
    file.with_name("next").write_text(text)
    os.replace(file.with_name("next"), file)


def test_the_content_covers_the_weights_their_configuration_and_the_settings_and_nothing_else(rank, folder):
    contents = [load(rank, folder), load(rank, folder, settings="other")]
    for name in (WEIGHTS, "adapter_config.json"):
        replace(folder / name, "new")
        contents.append(load(rank, folder))
    (folder / "README.md").write_text("words")
    replace(folder / WEIGHTS, "new")

    assert len(set(contents)) == 4
    assert load(RankLoras(1), folder) == contents[-1]


def test_files_that_change_while_they_are_loaded_name_no_content_even_if_they_change_back(rank, folder):
    def there_and_back():
        os.link(folder / WEIGHTS, folder / "kept")  # so that its inode is not used again
        replace(folder / WEIGHTS, "new")
        replace(folder / WEIGHTS, "old")

    earlier = load(rank, folder)

    assert load(rank, folder, meanwhile=there_and_back) == Bypass.LORA_UNIDENTIFIED
    assert not rank.will_compute_with(ExpectedLora(1, earlier))


def test_a_link_that_is_switched_names_what_it_leads_to_and_nothing_if_it_is_switched_back_in_a_load(rank, folder):
    link, other = folder / "current", folder / "other"
    other.mkdir()
    (other / WEIGHTS).write_text("new")

    def switch(*targets):
        os.link(link, folder / f"kept{len(targets)}", follow_symlinks=False)  # so that its inode is not used again
        for target in targets:
            (folder / "next").symlink_to(target)
            os.replace(folder / "next", link)

    link.symlink_to(folder)
    old = load(rank, link)
    switch(other)

    assert not rank.will_compute_with(ExpectedLora(1, old))
    assert [report.content for report in rank.take_reports()] == [Bypass.LORA_CHANGED]
    assert load(rank, link) == load(rank, other) != old
    assert load(rank, link, meanwhile=lambda: switch(folder, other)) == Bypass.LORA_UNIDENTIFIED


def test_an_adapter_without_files_names_no_content(rank, tmp_path):
    assert load(rank, tmp_path) == Bypass.LORA_UNIDENTIFIED


def test_files_are_read_once_however_often_they_are_loaded(rank, folder, reads):
    content = load(rank, folder)

    assert load(rank, folder) == content
    assert rank.will_compute_with(ExpectedLora(1, content))
    assert reads.count(WEIGHTS) == 1


def test_the_status_of_a_file_that_was_just_written_is_not_trusted(folder, reads):
    load(RankLoras(0, clock_ns=lambda: (folder / WEIGHTS).stat().st_ctime_ns), folder)

    assert reads.count(WEIGHTS) == 2


def test_blocks_are_loaded_only_while_a_reload_would_give_their_content(rank, folder):
    expected = ExpectedLora(1, load(rank, folder))
    replace(folder / WEIGHTS, "old")
    assert rank.will_compute_with(expected)
    assert not rank.will_compute_with(expected._replace(content="other"))
    assert not rank.will_compute_with(expected._replace(number=2))

    replace(folder / WEIGHTS, "newer")

    assert [rank.will_compute_with(expected) for _ in range(2)] == [False, False]
    assert [report.content for report in rank.take_reports()] == [Bypass.LORA_CHANGED]


def test_blocks_of_an_adapter_from_a_hub_are_loaded_only_while_it_is_in_memory(rank, folder):
    expected = ExpectedLora(1, load(rank, folder, is_still_in_memory=iter([True, False]).__next__))

    assert [rank.will_compute_with(expected) for _ in range(2)] == [True, False]


def test_a_volume_that_hangs_fails_the_loads_and_holds_only_the_first(rank, folder, monkeypatch):
    expected, answers = ExpectedLora(1, load(rank, folder)), threading.Event()
    monkeypatch.setattr(lora_files, "_CHECK_SECONDS", 0)
    monkeypatch.setattr(rank, "look_at", lambda folder: answers.wait() and None)

    try:
        assert not rank.will_compute_with(expected)
        monkeypatch.setattr(lora_files, "_CHECK_SECONDS", None)
        assert not rank.will_compute_with(expected)
    finally:
        answers.set()
