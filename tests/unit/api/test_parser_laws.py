"""What holds of our parsers for any input."""

import copy
import itertools
import json
from fractions import Fraction

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from api import ApiError, Selector
from api.client.watch import LineSplitter, parse_event
from api.errors import error_from
from api.mergepatch import changes, diff, merge, pruned
from api.sandboxes import names
from controller import Settings
from controller.process.flags import duration
from controller.templates.staleness import Revision
from tests.support import pod_template, sandbox, template


def objects_of(values):
    return st.dictionaries(st.sampled_from("abc"), values, max_size=3)


def nested(leaves):
    return st.recursive(leaves, lambda v: objects_of(v) | st.lists(v, max_size=2), max_leaves=6)


def encoded(value):
    """Unlike `==`, it tells true from 1."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False).encode()


scalars = st.sampled_from([0, 1, False, True, "", "é\n\u2028"])
documents = objects_of(nested(scalars))  # no null: a merge patch cannot store one
patches = objects_of(nested(scalars | st.none()))

# Watch framing

events = st.fixed_dictionaries(
    {"type": st.sampled_from(["ADDED", "MODIFIED", "DELETED", "BOOKMARK"]), "object": patches}
)


@given(st.lists(events, max_size=4), st.sampled_from([b"\n", b"\r\n", b"\n\n"]), st.data())
def test_a_stream_cut_anywhere_gives_exactly_its_whole_events(sent, ending, data):
    lines = [encoded(event) + ending for event in sent]
    stream = b"".join(lines)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)), min_size=1)))
    splitter = LineSplitter()
    chunks = (stream[start:end] for start, end in itertools.pairwise([0, *cuts]))
    parsed = [parse_event(line) for chunk in chunks for line in splitter.feed(chunk)]
    starts = itertools.accumulate(map(len, lines), initial=0)
    whole = [e for e, at in zip(sent, starts, strict=False) if b"\n" in stream[at : cuts[-1]]]
    assert [{"type": e.type, "object": json.loads(bytes(e.object))} for e in parsed] == whole


@st.composite
def damaged(draw, values):
    intact = encoded(draw(values))
    at = draw(st.integers(0, len(intact)))
    return intact[:at] + draw(st.binary(max_size=2)) + intact[at + draw(st.integers(0, 2)) :]


anything = nested(scalars | st.none())
causes = st.lists(st.fixed_dictionaries({"reason": anything}), max_size=2)
statuses = st.fixed_dictionaries(
    {"code": st.integers(0, 600), "message": st.just("it went wrong")},
    optional={"reason": anything, "details": st.fixed_dictionaries({"causes": causes})},
)


@given(damaged(events | st.fixed_dictionaries({"type": st.just("ERROR"), "object": statuses})))
@example(b'{"type": "ADD\xff", "object": {}}')
@example(b'{"type": "ADDED", "object": ' + b"[" * 100_000)
def test_a_damaged_line_is_an_event_or_an_error_that_the_informer_retries(line):
    try:
        event = parse_event(line)
    except ApiError as error:
        outcome = error.message
    else:
        outcome = event.type != "ERROR" and bytes(event.object) in line
    assert outcome


@given(damaged(statuses) | statuses.map(encoded), st.integers(400, 599))
@example(b'{"message": "caf\xe9"}', 502)
@example(b'{"details": {"causes": [{"reason": []}]}}', 500)
def test_any_error_body_gives_an_error_with_its_code(body, code):
    error = error_from(body, code)
    assert isinstance(error, ApiError)
    assert error.code == code
    assert error.message


# Selectors

label_keys = st.sampled_from(["a", "b.c_d", "example.com/a", "in", "notin"])
label_values = st.sampled_from(["", "x", "Y-1", "in"])
label_maps = st.dictionaries(label_keys, label_values)
terms = st.tuples(
    label_keys,
    st.sampled_from(["exists", "!", "=", "==", "!=", "in", "notin"]),
    st.lists(label_values, min_size=1, max_size=3),
)


def spelled(term, gap):
    key, operator, values = term
    if operator in ("exists", "!"):
        return key if operator == "exists" else f"!{gap}{key}"
    if operator in ("in", "notin"):
        return f"{key} {operator}{gap}({gap}{f'{gap},{gap}'.join(values)}{gap})"
    return f"{key}{gap}{operator}{gap}{values[0]}"


def satisfies(labels, term):
    key, operator, values = term
    if operator in ("exists", "!"):
        return (key in labels) == (operator == "exists")
    wanted = values if operator in ("in", "notin") else values[:1]
    return (labels.get(key) in wanted) == (operator in ("=", "==", "in"))


@given(st.lists(terms, max_size=3), st.sampled_from(["", " ", " \t"]), label_maps)
def test_a_selector_means_all_its_terms_in_any_order_and_spacing(written, gap, labels):
    selector = Selector.parse(",".join(gap + spelled(term, gap) + gap for term in written))
    assert selector.matches(labels) == all(satisfies(labels, term) for term in written)
    assert selector == Selector.parse(",".join(spelled(term, "") for term in reversed(written)))
    assert selector == Selector.parse(str(selector))


syntax = st.lists(st.sampled_from([*"ab,=!()/ \n-é", " in ", " notin "]), max_size=8).map("".join)


def parsed_or_none(parse, source):
    try:
        return parse(source)
    except ValueError:
        return None


@given(syntax)
def test_any_text_is_refused_or_keeps_its_meaning_when_sent(text):
    selector = parsed_or_none(Selector.parse, text)
    assert selector is None or Selector.parse(str(selector)) == selector


@given(label_keys | syntax, label_values | syntax)
def test_no_label_turns_into_syntax(key, value):
    if (selector := parsed_or_none(Selector.of, {key: value})) is not None:
        sent = Selector.parse(str(selector))
        assert sent == selector
        assert sent.matches({key: value})
        assert not sent.matches({key: value + "x"})


# Durations

NANOSECONDS = {"ns": 1, "us": 10**3, "µs": 10**3, "μs": 10**3, "ms": 10**6, "s": 10**9}
NANOSECONDS |= {"m": 60 * 10**9, "h": 3600 * 10**9}
digits = st.text("0123456789", min_size=1, max_size=4)
decimals = st.builds(str.format, st.sampled_from(["{}", "{}.", ".{}", "{}.{}"]), digits, digits)
spans = st.lists(st.tuples(decimals, st.sampled_from(list(NANOSECONDS))), min_size=1, max_size=4)


@given(st.sampled_from(["", "+", "-"]), spans)
def test_a_duration_is_the_sum_of_its_parts(sign, parts):
    total = sum(Fraction(number) * NANOSECONDS[unit] for number, unit in parts) / 10**9
    text = sign + "".join(number + unit for number, unit in parts)
    assert duration(text) == pytest.approx(float(-total if sign == "-" else total), 1e-12, 0)


@given(spans, st.sampled_from(["5", ".s", " ", "\n", "1d", "-1s", "1e3s", "1S", "\u0663s"]))
@example([("100", "ms")] * 40, "5")  # must not take a regular expression for ever
def test_a_duration_with_anything_left_over_is_refused(parts, rest):
    with pytest.raises(ValueError, match="expected a duration such as"):
        duration("".join(number + unit for number, unit in parts) + rest)


@given(st.integers(7, 400))
def test_a_duration_too_long_for_go_is_refused(length):
    with pytest.raises(ValueError, match="under 290 years"):
        duration("9" * length + "h")


# Quantities

SCALES = {suffix: Fraction(1000) ** power for power, suffix in enumerate("num kMGTPE", -3)}
SCALES |= {f"{prefix}i": Fraction(1024) ** power for power, prefix in enumerate("KMGTPE", 1)}
SCALES |= {"e3": Fraction(1000), "E6": Fraction(10**6), "e-3": Fraction(1, 1000)}
quantities = st.tuples(
    st.sampled_from(["0", "1", "+1", "1.0", "0.5", ".5", "500", "512", "1000", "1024", "0.001"]),
    st.sampled_from(list(SCALES)),
)
places = st.sampled_from(
    [
        lambda amount: pod_template(container={"resources": {"limits": {"memory": amount}}}),
        lambda amount: pod_template(container={"resources": {"requests": {"a.io/b": amount}}}),
        lambda amount: pod_template(overhead={"cpu": amount}),
        lambda amount: pod_template(volumes=[{"name": "v", "emptyDir": {"sizeLimit": amount}}]),
    ]
)


def outdates(place, written, stored):
    revision, other = (
        Revision(template(pod_template=place(amount)), Settings()) for amount in (written, stored)
    )
    labels = {names.TEMPLATE_HASH: names.name_hash("tpl")}
    return revision.outdates(sandbox(meta={"labels": labels}).replace(spec=other.spec))


def text_of(quantity):
    return "".join(quantity).strip()


def value_of(quantity):
    return Fraction(quantity[0]) * SCALES[quantity[1]]


@given(places, quantities, quantities)
def test_a_member_is_outdated_just_when_an_amount_differs(place, one, other):
    assert outdates(place, text_of(one), text_of(other)) == (value_of(one) != value_of(other))


@given(places, quantities)
def test_respelling_an_amount_outdates_nothing(place, quantity):
    value = value_of(quantity)
    plain = int(value) if value.denominator == 1 and value < 2**63 else f"{int(value * 10**12)}e-12"
    assert not outdates(place, text_of(quantity), plain)


@given(places, st.integers(1, 10**30), st.sampled_from(["e", "e-", "E+"]))
def test_an_absurd_exponent_is_compared_without_being_worked_out(place, exponent, sign):
    amount = f"1{sign}{exponent}"
    assert not outdates(place, amount, amount)
    assert outdates(place, amount, "7")


# Merge patches


@given(documents, documents)
@example({"a": 0, "b": [{"c": True}]}, {"a": False, "b": [{"c": 1}]})
def test_a_diff_turns_the_old_into_the_new(old, new):
    assert encoded(merge(old, diff(old, new))) == encoded(new)


@given(documents, patches)
def test_every_entry_of_a_diff_is_needed(old, edit):
    new = merge(old, edit)
    patch = diff(old, new)
    assert bool(patch) == (encoded(old) != encoded(new))
    for key in patch:
        without = {name: value for name, value in patch.items() if name != key}
        assert encoded(merge(old, without)) != encoded(new)


@given(documents, patches)
def test_a_patch_can_be_repeated_and_touches_only_what_it_names(target, patch):
    originals = copy.deepcopy([target, patch])
    once = merge(target, patch)
    assert encoded(merge(once, patch)) == encoded(once)
    assert once.keys() == {key for key, value in (target | patch).items() if value is not None}
    assert all(once[key] == target[key] for key in target.keys() - patch.keys())
    assert encoded([target, patch]) == encoded(originals)


@given(label_maps, st.dictionaries(label_keys, label_values | st.none()))
def test_a_pruned_label_patch_does_as_much_and_is_empty_when_that_is_nothing(current, wanted):
    obj = {"metadata": {"labels": current}}
    patch = pruned({"metadata": {"labels": changes(current, wanted)}})
    assert merge(obj, patch) == merge(obj, {"metadata": {"labels": wanted}})
    assert bool(patch) == (merge(obj, patch) != obj)
