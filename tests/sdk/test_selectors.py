import pytest

from hyperfed import selectors
from hyperfed.errors import InvalidError

LABELS = {"team": "a", "size": "8", "example.com/empty": ""}


@pytest.mark.parametrize(
    "text",
    [
        *["", "team=a", "team == a", "team!=b", "other!=a", "team", "!other", "size>7,size<9"],
        *["team in (a, b), size notin (1,2)", "example.com/empty="],
    ],
)
def test_matching(text):
    assert selectors.matches(selectors.parse(text), LABELS)


@pytest.mark.parametrize(
    "text", ["team=b", "other=", "!team", "other", "team notin (a)", "size>8", "team>1", "team,b"]
)
def test_not_matching(text):
    assert not selectors.matches(selectors.parse(text), LABELS)


@pytest.mark.parametrize("text", ["=a", "a=b,", "a in b", "a in (b", "a b", "a" * 5000])
def test_what_is_no_selector(text):
    with pytest.raises(InvalidError, match="label selector"):
        selectors.parse(text)


def test_an_object_means_what_the_notation_means():
    expression = {"key": "spot", "operator": "DoesNotExist"}
    selector = selectors.from_object({"matchLabels": {"a": "b"}, "matchExpressions": [expression]})
    assert selector == selectors.parse("a=b,!spot")
