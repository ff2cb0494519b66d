"""Times, integers, quantities and names: all that the CRDs' schemas admit, edges first."""

from hypothesis import strategies as st

INT64 = 2**63 - 1


def _digits(width, *edges, most):
    return (st.sampled_from(edges) | st.integers(min(edges), most)).map(f"{{:0{width}}}".format)


# The API server's check of `format: date-time` is looser than RFC 3339 in each of these ways.
times = st.builds(
    "{}-{}-{}{}{}:{}:{}{}{}{}".format,
    _digits(4, 0, 1, 1969, 9999, most=9999),
    _digits(2, 1, 12, most=12),
    _digits(2, 1, most=28),
    st.sampled_from("Tt"),
    _digits(2, 0, 23, most=23),
    _digits(2, 0, 59, most=59),
    _digits(2, 0, 59, most=59),
    st.sampled_from(["", ".5", ".9999999999", ",5", "x1"]),
    st.sampled_from(["Z", "z", "+00:00", "+23:59", "-23:59", "+99:99", "-24:00"]),
    st.sampled_from(["", "", "", "Tand more"]),
) | st.sampled_from(
    [
        *("0000-01-01T00:00:00Z", "0000-02-29T00:00:00Z", "0001-01-01T00:00:00+23:59"),
        *("9999-12-31T23:59:59Z", "9999-12-31T23:59:59.9999999Z", "9999-12-31T23:59:59-23:59"),
    ]
)


def integers(least=-INT64 - 1, most=INT64):
    """`format: int32` is not enforced."""
    edges = (least, most, 0, 1, 2**31 - 1, 2**31, 2**53 + 1)
    return st.sampled_from([n for n in edges if least <= n <= most]) | st.integers(least, most)


quantities = integers(0) | st.builds(
    "{}{}{}".format,
    st.sampled_from(["", "+"]),
    st.sampled_from(["1", "64", "900.", ".5", "007", "1.0000000001", str(INT64), "9" * 25]),
    st.sampled_from(["", *"numkMGTPE", "Ki", "Mi", "Gi", "Ei", "e9", "E+9", "e-3", "e300"]),
)

_labels = st.from_regex(r"[a-z0-9]([-a-z0-9]{0,8}[a-z0-9])?", fullmatch=True)
names = st.lists(_labels, min_size=1, max_size=3).map(".".join) | st.builds(
    lambda first, length, filler: (first + filler * length)[: length - 1] + "z",
    st.sampled_from("a7"),
    st.sampled_from([55, 56, 57, 58, 63, 64, 248, 253]),
    st.sampled_from(["n", "-", "n"]),
)


def instances(schema):
    """Of an OpenAPI schema, leaving CEL rules aside. Pod specs pass through, so they stay small."""
    if "enum" in schema:
        return st.sampled_from(schema["enum"])
    if schema.get("x-kubernetes-int-or-string"):
        return quantities
    match schema.get("type"):
        case "string":
            return times if schema.get("format") == "date-time" else names
        case "integer":
            return integers(schema.get("minimum", -INT64 - 1), schema.get("maximum", INT64))
        case "boolean":
            return st.booleans()
        case "array":
            return st.lists(instances(schema["items"]), max_size=2)
    fields = schema.get("properties", {})
    if "containers" in fields:
        return st.just({"containers": [{"name": "main", "image": "python"}]})
    return st.fixed_dictionaries({name: instances(field) for name, field in fields.items()})
