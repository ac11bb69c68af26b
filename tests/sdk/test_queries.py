"""Tests users' jq, and its limits."""

from concurrent.futures import ThreadPoolExecutor

import jq
import pytest

from hyperfed.queries import RunawayError, evaluate


def answer(expression, obj=None):
    return evaluate([expression], obj or {"n": 1})[expression]


@pytest.mark.parametrize("path", [".a", ".a.b", ".x.y.z", '.a["c/d.e"]', ".a.no", ".empty.b"])
def test_plain_paths_give_what_jq_gives(path):
    obj = {"a": {"b": [1], "c/d.e": 0, "no": False}, "empty": {}}
    assert answer(path, obj).values == jq.compile(path).input_value(obj).all()


def test_there_is_no_environment(monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "made-up")
    assert answer("$ENV, env").values == [{}, {}]


def test_there_are_no_files(tmp_path):
    (tmp_path / "data.json").write_text('"made-up"')
    expression = f'import "data" as $data {{search: "{tmp_path}"}}; $data'
    assert jq.compile(expression).input_value(0).all() == [["made-up"]]
    found = answer(expression)
    assert (found.values, bool(found.error)) == ((), True)


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("repeat(1)", "gives more than 1,000 results"),
        ('"x" * (5e6 * .n)', "gives more than 4 MiB"),
        ("reduce range(500) as $i (1; [.])", "gives a result that is nested too deeply"),
        ('error("no")', "no"),
    ],
)
def test_results_are_bounded(expression, error):
    assert answer(expression).error == error


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        pytest.param("until(false; .)", "runs for more than 2 s", marks=pytest.mark.long),
        ('"x" * (1e9 * .n)', "needs more than 256 MiB"),
    ],
)
def test_a_runaway_is_named_and_the_next_expression_runs(expression, words):
    with pytest.raises(RunawayError, match=words) as caught:
        evaluate([".n + 1", expression, ".n + 2"], {"n": 1})
    assert caught.value.expression == expression
    assert answer(".n + 1").values == [2]


def test_threads_get_their_own_answers():
    with ThreadPoolExecutor(4) as pool:
        doubled = pool.map(lambda n: answer(".n * 2", {"n": n}).first, range(100))
    assert list(doubled) == list(range(0, 200, 2))
