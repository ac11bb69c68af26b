"""Tests which archives the hub takes as safe to unpack."""

import gzip
import subprocess
import tarfile

import pytest

from hyperfed import InvalidError
from hyperfed_services.bundles import archive_check
from hyperfed_services.bundles.archive_check import ArchiveCheck
from tests.sdk.bundles.folders import fill
from tests.services.bundles.archives import END, archive, entry


def check(data):
    checker = ArchiveCheck()
    checker.feed(data)
    checker.finish()


def link(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=target)


def folder(name):
    return entry(name, type=tarfile.DIRTYPE)


def with_prefix(header):
    header = bytearray(header)
    header[345:347], header[148:156] = b"..", b" " * 8
    header[148:155] = b"%06o\0" % sum(header)
    return bytes(header)


FAULTY = {
    "absolute": (archive(entry("/x")), "not a plain path"),
    "parent": (archive(folder("a"), entry("a/../../x")), "not a plain path"),
    "long parent": (archive(entry("../" + "x" * 200)), "not a plain path"),
    "file as folder": (archive(entry("a/", entry("../x"))), "not a plain path"),
    "absolute link": (archive(link("a", "/x")), "may lead out"),
    "link up": (archive(folder("a"), link("a/b", "../..")), "may lead out"),
    "link by a link": (archive(link("a", "."), link("b", "a/..")), "may lead out"),
    "long link": (archive(link("a", "x/" * 60 + "../" * 61)), "may lead out"),
    "below a link": (archive(folder("a"), link("b", "a"), entry("b/x")), "below a link"),
    "over a link": (archive(link("a", "b"), entry("a")), "repeated"),
    "over a folder": (archive(folder("a"), entry("a/x"), link("a", "b")), "repeated"),
    "hard link": (archive(entry("a", type=tarfile.LNKTYPE, linkname="b")), "not a plain file"),
    "busybox's hard link": (archive(entry("a", linkname="../b")), "not a plain file"),
    "device": (archive(entry("a", type=tarfile.CHRTYPE)), "not a plain file"),
    "sparse": (archive(entry("a", type=tarfile.GNUTYPE_SPARSE)), "not a plain file"),
    "setuid": (archive(entry("a", mode=0o4755)), "setuid"),
    "hidden in a folder": (archive(entry("a", entry("../x"), type=tarfile.DIRTYPE)), "has content"),
    "pax": (archive(entry("a" * 200, form=tarfile.PAX_FORMAT)), "another format"),
    "prefix": (archive(with_prefix(entry("a"))), "another format"),
    "checksum": (archive(b"b" + entry("a")[1:]), "damaged"),
    "very long name": (archive(entry("a" * 5000)), "over 4000 bytes"),
    "after the end": (archive(entry("a"), END[:512], entry("../x")), "follows the end"),
    "second stream": (archive(entry("a")) + archive(entry("../x")), "follows its gzip"),
    "too large": (archive(entry("a", size=201 << 20)), "more than 200 MiB"),
    "huge": (archive(entry("a", size=1 << 40)), "faulty number"),
    "no end": (gzip.compress(entry("a", size=600)), "cut short"),
    "cut": (archive(entry("a"))[:-1], "cut short"),
    "no gzip": (entry("a") + END, "gzip's format"),
}


@pytest.mark.parametrize("case", FAULTY)
def test_a_faulty_archive_is_refused_with_its_cause(case):
    data, cause = FAULTY[case]
    with pytest.raises(InvalidError, match=cause):
        check(data)


def test_entries_and_padding_are_bounded(monkeypatch):
    monkeypatch.setattr(archive_check, "MAX_ENTRIES", 2)
    monkeypatch.setattr(archive_check, "_MOST_TAR_BYTES", 1 << 20)
    check(archive(entry("a"), entry("b")))
    with pytest.raises(InvalidError, match="more than 2 files"):
        check(archive(entry("a"), entry("b"), entry("c")))
    with pytest.raises(InvalidError, match="unpacks to more"):
        check(archive(bytes(2 << 20)))


def test_the_tar_command_that_errors_name_makes_a_sound_archive(tmp_path):
    fill(tmp_path, dict.fromkeys(("a/b", "a.b", "B", "a/" + "c" * 150), "text"))
    command = archive_check._FORMAT.split("`")[1].split()
    data = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    check(data)
    assert b"./a.b" in gzip.decompress(data)
