"""The gateway's pure parts, as tables. No address in them is dialled."""

import asyncio
import base64
import gzip
import json
import zlib
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import dns.asyncresolver
import dns.message
import dns.rdatatype
import dns.rrset
import pytest
from hypothesis import given
from hypothesis import strategies as st

from api import Credential, Egress, EgressRule
from controller.process.keyring import renewed, signer_among
from dataplane.decompression import BadCompression, Inflater
from dataplane.egress.masking import Mask
from dataplane.egress.origins import OriginResolver
from dataplane.egress.rules import HostRules
from dataplane.egress.targets import Target, readings_of, target_of
from dataplane.proxy.http import ProxyError

SECRET = b's3cret/"token"+~~>>??'
ESCAPED = rb"s3cret\/\"token&quot;\u002B%7e&#126;&#x3E;%253E?%3F"
RULES = Egress(
    rules=(
        EgressRule(name="issues", hosts=("api.test",), methods=("GET",), paths=("/r/*/issues/**",)),
        EgressRule(name="files", hosts=("api.test",), paths=("/f/*.txt",)),
        EgressRule(name="hidden", hosts=("api.test",), action="deny", paths=("/r/secret/**",)),
        EgressRule(name="cdn", hosts=("*.cdn.test",)),
        EgressRule(name="bad", hosts=("bad.cdn.test",), action="deny"),
        EgressRule(
            name="no-reads",
            hosts=("drop.cdn.test",),
            action="deny",
            methods=("GET",),
            paths=("/a",),
        ),
    ),
    credentials=(Credential(variable="T", hosts=("keyed.cdn.test",), secret="s"),),
)
DEFAULT = "(default deny)"


@pytest.mark.parametrize(
    ("asked", "allowed", "rule"),
    [
        ("GET api.test:443 /r/app/issues", True, "issues"),
        ("GET api.test:443 /r/app/issues/7/comments", True, "issues"),
        ("POST api.test:443 /r/app/issues", False, DEFAULT),
        ("WEBSOCKET api.test:443 /r/app/issues", False, DEFAULT),
        ("GET api.test:443 /r/app/issues-old", False, DEFAULT),
        ("GET api.test:443 /r/a/b/issues", False, DEFAULT),
        ("GET api.test:443 /R/app/issues", False, DEFAULT),
        ("GET api.test:8443 /r/app/issues", False, DEFAULT),
        ("GET api.test:443 /r/secret/issues", False, "hidden"),
        ("GET api.test:443 /r/SECRET/issues", False, "hidden"),
        ("PUT api.test:443 /f/a.txt", True, "files"),
        ("PUT api.test:443 /f/a/b.txt", False, DEFAULT),
        ("GET a.b.cdn.test:443 /", True, "cdn"),
        ("GET cdn.test:443 /", False, DEFAULT),
        ("GET evilcdn.test:443 /", False, DEFAULT),
        ("GET BAD.cdn.test.:443 /", False, "bad"),
        ("HEAD drop.cdn.test:443 /a/", False, "no-reads"),
        ("PUT drop.cdn.test:443 /a", True, "cdn"),
    ],
)
def test_rules(asked, allowed, rule):
    method, authority, path = asked.split()
    assert HostRules(RULES, target_of(authority, None)).request_verdict(method, path) == (
        allowed,
        rule,
    )


def test_tls_is_opened_only_where_a_rule_or_a_credential_needs_it():
    hosts = ("a.cdn.test", "api.test", "drop.cdn.test", "keyed.cdn.test")
    assert [HostRules(RULES, Target(host, 443)).needs_inspection for host in hosts] == [
        False,
        True,
        True,
        True,
    ]


@pytest.mark.parametrize(
    "path",
    [
        "/a/../b",
        "/a/%2e%2E/b",
        "/a/.",
        "/a//b",
        "/a%2F..%2Fb",
        "/a%2F/b",
        "/@a%2f..",
        "/a%5cb",
        "/a\\b",
        "/a%252e",
        "/a;x/b",
        "/a%00",
        "/a%",
        "/a%c0%ae",
        "/a#b",
        "/a%3Fb",
        "/a./b",
        "/a%20",
    ],
)
def test_an_ambiguous_path_is_refused(path):
    with pytest.raises(ProxyError, match="the path has"):
        readings_of(path)


def test_a_plain_path_is_decoded_and_loses_its_query():
    assert readings_of("/.well-known/%61%20b/c%2Bd/?x=//../%2F") == ["/.well-known/a b/c+d/"]


def test_an_escaped_slash_is_read_both_ways_except_in_an_npm_name():
    assert readings_of("/projects/a%2Fb/x") == ["/projects/a/b/x", "/projects/a%2Fb/x"]
    assert readings_of("/@scope%2fname") == ["/@scope/name"]


@pytest.mark.parametrize(
    "authority",
    [
        "a.test",
        "a.test:0",
        "a.test:65536",
        "u@a.test:1",
        "a..test:1",
        "2130706433:1",
        "0x7f.1:1",
        "010.0.0.1:1",
        "é.test:1",
        "[zz]:1",
        "[fe80::1%eth0]:1",
    ],
)
def test_a_host_that_could_be_read_in_two_ways_is_refused(authority):
    with pytest.raises(ProxyError):
        target_of(authority, None)


@pytest.mark.parametrize(
    ("address", "by_default", "with_everything_listed"),
    [
        *((each, True, True) for each in ("93.184.216.34", "2606:4700::1", "64:ff9b::5db8:d822")),
        *(
            (each, False, True)
            for each in ("10.1.2.3", "172.16.0.1", "192.168.0.1", "100.64.0.1", "fd12::1")
        ),
        *(
            (each, False, False)
            for each in (
                "127.0.0.1",
                "0.0.0.0",
                "169.254.169.254",
                "224.0.0.1",
                "::1",
                "::",
                "fe80::1",
            )
        ),
        *(
            (each, False, False)
            for each in (
                "::ffff:127.0.0.1",
                "64:ff9b::a9fe:a9fe",
                "2002:7f00:1::",
                "100.100.100.200",
                "fd00:ec2::254",
            )
        ),
        ("::ffff:10.0.0.1", False, True),
    ],
)
def test_addresses(address, by_default, with_everything_listed):
    assert OriginResolver((), ()).permits(address) is by_default
    assert OriginResolver(("0.0.0.0/0", "::/0"), ()).permits(address) is with_everything_listed


async def test_a_zone_that_never_responds_holds_up_no_other_name(monkeypatch):
    monkeypatch.setattr("dataplane.egress.origins._RESOLVE_SECONDS", 0.5)

    class Server(asyncio.DatagramProtocol):
        def connection_made(self, transport):
            self.transport = transport

        def datagram_received(self, data, sender):
            [question] = (query := dns.message.from_wire(data)).question
            answer = dns.message.make_response(query)
            if question.rdtype == dns.rdatatype.A:
                answer.answer.append(
                    dns.rrset.from_text(question.name, 1, "IN", "A", "93.184.216.34")
                )
            if question.name.to_text() == "quick.test.":
                self.transport.sendto(answer.to_wire(), sender)

    server, _ = await asyncio.get_running_loop().create_datagram_endpoint(Server, ("127.0.0.1", 0))
    addresses = OriginResolver((), ())
    addresses.resolver = dns.asyncresolver.Resolver(configure=False)
    addresses.resolver.nameservers, addresses.resolver.port = (
        ["127.0.0.1"],
        server.get_extra_info("sockname")[1],
    )
    slow = asyncio.gather(
        *(addresses.resolve(f"{n}.slow.test") for n in range(20)), return_exceptions=True
    )
    assert await addresses.resolve("quick.test") == ["93.184.216.34"]
    assert not slow.done()
    assert {error.reason for error in await slow} == {"Unresolved"}
    server.close()


async def test_a_name_yields_only_its_permitted_addresses():
    class Fixed(OriginResolver):
        async def resolve(self, name):
            return {
                "mixed.test": ["127.0.0.1", "93.184.216.34", "93.184.217.1"],
                "inner.test": ["10.0.0.1"],
            }[name]

    addresses = Fixed((), ("93.184.217.0/24",))
    assert await addresses.addresses_of(Target("mixed.test", 443)) == ["93.184.216.34"]
    for host in ("inner.test", "169.254.169.254"):
        with pytest.raises(ProxyError, match="only addresses that are private"):
            await addresses.addresses_of(Target(host, 443))


@given(
    st.lists(st.sampled_from([SECRET, ESCAPED, SECRET[:9], b"a", b" ", b"\n", b"\xff"])), st.data()
)
def test_a_mask_hides_the_same_however_the_body_is_cut(pieces, data):
    body, mask = b"".join(pieces), Mask([SECRET])
    cuts = sorted(data.draw(st.lists(st.integers(0, len(body)))))
    chunks = [body[start:end] for start, end in zip([0, *cuts], [*cuts, len(body)], strict=True)]
    expected = body.replace(SECRET, b"*" * len(SECRET)).replace(ESCAPED, b"*" * len(ESCAPED))
    assert b"".join(map(mask.feed, chunks)) + mask.finish() == expected


def test_a_mask_knows_the_usual_encodings_and_delays_no_line():
    forms = [quote(SECRET, "").encode(), json.dumps(SECRET.decode()).encode()]
    forms += [
        encode(lead + SECRET + b"x")
        for lead in (b"", b"u", b"u:")
        for encode in (base64.b64encode, base64.urlsafe_b64encode)
    ]
    for form in forms:
        assert Mask([SECRET]).whole(form).count(b"*") >= len(SECRET)
    assert Mask([SECRET]).feed(b"data: s3cret\n\n") == b"data: s3cret\n\n"
    assert Mask([SECRET]).feed(b"guess s3c") == Mask([SECRET]).feed(b"guess abc") == b"guess "


def test_inflating_goes_in_small_pieces_and_refuses_what_it_cannot_read():
    body = bytes(3_000_000)
    cases = [
        ("gzip", gzip.compress(body[:5]) + gzip.compress(body[5:])),
        ("deflate", zlib.compress(body)),
        ("deflate", zlib.compress(body, wbits=-15)),
    ]
    for encoding, packed in cases:
        inflater = Inflater(encoding)
        pieces = [*inflater.feed(packed[:1]), *inflater.feed(packed[1:])]
        inflater.finish()
        assert (b"".join(pieces), max(map(len, pieces))) == (body, 64 * 1024)
    list((cut := Inflater("gzip")).feed(gzip.compress(body)[:-9]))
    for attempt in (
        cut.finish,
        lambda: list(Inflater("gzip").feed(b"plain text")),
    ):
        with pytest.raises(BadCompression):
            attempt()


def test_an_authority_is_published_for_a_third_of_its_life_before_it_signs():
    start, lifetime, authorities, published = (
        datetime(2030, 1, 1, tzinfo=UTC),
        timedelta(days=90),
        [],
        {},
    )
    for day in range(0, 300, 3):
        authorities = renewed(authorities, now := start + timedelta(days=day), lifetime)
        for each in authorities:
            published.setdefault(each.public_pem, day)
        signer = signer_among(authorities, now)
        assert published[signer.public_pem] in (0, *range(day - 29))
        assert signer.share_lived(now) < 0.7
        assert len(authorities) <= 3
    [fresh] = renewed(authorities, later := now + 2 * lifetime, lifetime)
    assert signer_among([fresh], later) == fresh


@pytest.mark.parametrize("spelling", [b"%s", b"x=%s;", b"\0\0%s\0"])
@pytest.mark.parametrize("escaped", [False, True])
def test_pauses_in_a_stream_give_away_at_most_three_characters(spelling, escaped):
    value = b"a/cd-secret-value-0123456789"
    shown = value.replace(b"/", b"%2F") if escaped else value
    mask, passed = Mask([value]), b""
    for byte in spelling % shown:
        passed += mask.feed(bytes([byte])) + mask.release()
    known = shown[: shown.index(b"d")]
    assert passed + mask.finish() == spelling % known.ljust(len(shown), b"*")


def test_a_pause_does_not_confirm_a_guess_past_the_first_characters():
    def is_held(guess):
        mask = Mask([b"ghp_0123456789abcdef"])
        return mask.feed(guess) + mask.release() == b""

    assert [is_held(guess) for guess in (b"ghp_01", b"ghp_0x", b"0123456")] == [True, True, False]


BY_PROGRAM = Egress(
    rules=(
        EgressRule(name="git", hosts=("a.test",), programs=("/usr/bin/git", "/opt/tools/**")),
        EgressRule(name="any", hosts=("b.test",)),
        EgressRule(name="no-curl", hosts=("b.test",), action="deny", programs=("/usr/*/curl",)),
    )
)


@pytest.mark.parametrize(
    ("host", "names", "verdict"),
    [
        ("a.test", ["/usr/lib/git-core/git-remote-http", "/usr/bin/git"], (True, "git")),
        ("a.test", ["/opt/tools/a/b"], (True, "git")),
        ("a.test", ["/usr/bin/git2"], (False, DEFAULT)),
        ("a.test", [], (False, DEFAULT)),
        ("b.test", ["/usr/bin/git"], (True, "any")),
        ("b.test", ["/usr/bin/curl"], (False, "no-curl")),
        ("b.test", [], (False, "no-curl")),
    ],
)
def test_a_program_with_no_identity_gets_no_allowance_and_every_denial(host, names, verdict):
    rules = HostRules(BY_PROGRAM, Target(host, 443), names)
    assert rules.connection_verdict() == rules.request_verdict("GET", "/") == verdict
