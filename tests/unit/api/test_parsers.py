import pytest

from api import (
    AlreadyExists,
    Conflict,
    Expired,
    Invalid,
    NamespaceTerminating,
    NotFound,
    NotServed,
    Selector,
    Unavailable,
)
from api.client.watch import LineSplitter, parse_event
from api.errors import error_from


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        ("", True),
        ("app=web", True),
        (" app == web , tier ", True),
        ("app!=web", False),
        ("other!=x", True),
        ("app in (db, web)", True),
        ("app notin (db,web)", False),
        ("!tier", False),
        ("tier=", True),
        ("example.com/a", False),
    ],
)
def test_selectors(text, matches):
    selector = Selector.parse(text)
    assert selector.matches({"app": "web", "tier": ""}) is matches
    assert Selector.parse(str(selector)) == selector


@pytest.mark.parametrize("text", ["a=b,", "a b", "a in b", "=b", "a=b=c", "a=-b", "A/b"])
def test_bad_selectors_are_refused(text):
    with pytest.raises(ValueError, match="invalid label"):
        Selector.parse(text)


@pytest.mark.parametrize("value", ["x,admin=true", "x\n", "x y"])
def test_a_label_value_cannot_become_syntax(value):
    with pytest.raises(ValueError, match="invalid label value"):
        Selector.of({"owner": value})


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_lines_survive_any_chunking_and_a_cut_tail_is_dropped(size):
    stream, splitter = b'{"a": 1}\n\n{"b": 2}\n{"cut', LineSplitter()
    lines = [
        line for at in range(0, len(stream), size) for line in splitter.feed(stream[at : at + size])
    ]
    assert lines == [b'{"a": 1}', b'{"b": 2}']


def test_an_error_event_is_raised():
    with pytest.raises(Expired):
        parse_event(b'{"type": "ERROR", "object": {"code": 410, "message": "too old"}}')


@pytest.mark.parametrize(
    ("code", "body", "kind"),
    [
        (409, b'{"reason": "Conflict"}', Conflict),
        (409, b'{"reason": "AlreadyExists"}', AlreadyExists),
        (
            403,
            b'{"details": {"causes": [{"reason": "NamespaceTerminating"}]}}',
            NamespaceTerminating,
        ),
        (504, b'{"details": {"causes": [{"reason": "ResourceVersionTooLarge"}]}}', Expired),
        (413, b"{}", Invalid),
        (404, b'{"details": {"name": "a"}}', NotFound),
        (404, b"404 page not found", NotServed),
        (502, b"<html>Bad Gateway</html>", Unavailable),
    ],
)
def test_errors_are_typed(code, body, kind):
    assert type(error_from(body, code)) is kind
