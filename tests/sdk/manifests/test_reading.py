"""Tests how text is parsed: YAML as kubectl reads it, JSON, and encodings."""

import codecs
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperfed.manifests import load
from hyperfed.manifests.parsing.sources import read_file
from tests.sdk.manifests.builders import hyperjob, with_metadata


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("reading") / "input.yaml"

    def read(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        _, entries, faults = read_file(path)
        return [entry.value for entry in entries], [str(f).partition(".yaml")[2] for f in faults]

    return read


# As kubectl 1.34 prints them.
SCALARS = {
    "y": True,
    "n": False,
    "On": True,
    "NO": False,
    "yEs": "yEs",
    "'y'": "y",
    "~": None,
    "1e3": 1000,
    "0o17": 15,
    "017": 15,
    "08": 8,
    "0X1f": 31,
    "0b11": 3,
    "-0o7": -7,
    "1_000": 1000,
    "+1": 1,
    ".5": 0.5,
    "1.": 1,
    "1.0": 1,
    "99999999999999999999": 1e20,
    "1:30": "1:30",
    "2024-01-01": "2024-01-01",
    "=": "=",
    "1e999": "1e999",
    "._5": "._5",
    "!!str 1": "1",
    "!other 3": "3",
    "!!binary aGk=": "hi",
    "! 12": "12",
}


@pytest.mark.parametrize(("text", "expected"), SCALARS.items())
def test_scalars_are_typed_as_kubectl_types_them(read, text, expected):
    [document], _ = read(f"v: {text}")
    assert (document["v"], type(document["v"])) == (expected, type(expected))


def test_keys_become_strings(read):
    assert read("{1: a, 1.50: b, y: c, 0x10: d}")[0] == [
        {"1": "a", "1.5": "b", "true": "c", "16": "d"}
    ]


def test_a_merge_replaces_keys_above_it_and_earlier_sources_win(read):
    [document], faults = read("a: &a {p: 1, q: 1}\nb: {p: 2, <<: [*a, {p: 3, r: 3}], q: 2}")
    assert (document["b"], faults) == ({"p": 1, "q": 2, "r": 3}, [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: 1\nb: 2\na: 3", ":3: the key 'a' is on line 1 already"),
        ('{"a": 1,\n"a": 2}', ":2: the key 'a' is on line 1 already"),
        ("apiVersion: v1\napiVersion: v1", "is a --- missing?"),
        ("a:\n\tb: 1", "indent with spaces"),
        ("a:\n  b: 1\n c: 2", ":3: invalid YAML: did not find expected key"),
        ("a: 1\nb\nc: 2", ":2: invalid YAML"),
        ("a: {{ image }}", "left unfilled"),
        ("a: &a [*a]", ":1: this alias has no complete anchor"),
        ("a: &a 1\n---\nb: *a", ":3: this alias has no complete anchor"),
        ("a: {<<: 3}", "<< takes a mapping"),
        ("a: !!int x", "is no !!int"),
        ("a: 1\nb: \x00", ":2: a control character"),
        (b"a: 1\nb: caf\xe9", ":2: this is not UTF-8"),
        ('{"a": 1,\n"b": [1}', ":2: invalid JSON"),
        ("```yaml\na: 1\n```", "remove the ``` lines"),
        ("a:\xa01\nb: 2", "no-break spaces"),
        ('// note\n{\n"a": 1}', "// starts no comment"),
        ('{"a": 1', "the text ends before"),
        ('{"a" "b"}', "expected ':'"),
    ],
)
def test_faults_name_their_line_and_cause(read, text, expected):
    [fault] = read(text)[1]
    assert expected in fault


def test_json_that_a_yaml_parser_refuses(read):
    text = '\t{\n\t"a"\n\t: "\\ud83d\\ude80\\/\x7f"\n}{"b":1}\n{"c":[]}'
    assert read(text) == ([{"a": "🚀/\x7f"}, {"b": 1}, {"c": []}], [])


def test_json_documents_between_yaml_separators(read):
    assert read('{"a": 1}\n---\n{"b": 2}\n---\n') == ([{"a": 1}, {"b": 2}], [])


@pytest.mark.parametrize("shift", range(12))
def test_json_tokens_across_the_edge_of_a_buffer(read, shift):
    value = {"pad": "x" * (65510 + shift), "a": ['\\"é', 12345, True]}
    assert read(json.dumps(value, ensure_ascii=False)) == ([value], [])


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@settings(deadline=None, derandomize=True)
@given(JSON, st.sampled_from([None, 2, "\t"]), st.booleans())
def test_json_is_read_as_the_standard_library_writes_it(read, value, indent, escape):
    assert read(json.dumps({"v": value}, indent=indent, ensure_ascii=escape)) == (
        [{"v": value}],
        [],
    )


def test_files_joined_with_their_byte_order_marks(read):
    assert read("\ufeffa: 1\n\ufeff---\nb: 2\n") == ([{"a": 1}, {"b": 2}], [])


ENCODINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16-unmarked": lambda text: text.encode("utf-16-le"),
}


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
@pytest.mark.parametrize("syntax", ["yaml", "json"])
def test_every_encoding_gives_the_same_object(tmp_path, encode, syntax):
    job = with_metadata(hyperjob(), annotations={"note": "naïve 🚀\nsecond line\n"})
    text = yaml.dump(job, allow_unicode=True) if syntax == "yaml" else json.dumps(job, indent="\t")
    path = tmp_path / "job"
    path.write_bytes(encode(text))
    assert load([path]).objects == load([job]).objects
