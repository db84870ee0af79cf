"""The S3 back end's signatures, addresses and errors, and the ways in which services differ."""

import base64
import email.utils
import hashlib
import hmac
import itertools
import re
import time
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import pytest
from backends import Failure
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.utils import percent_encode, percent_encode_sequence
from servers import Reply, s3_error

STORED = Reply(200, b"", {"etag": '"new"'})


@pytest.fixture
def mock(serve, setenv):
    def start(*replies):
        server = serve(*replies)
        setenv(AWS_ENDPOINT_URL=server.url)
        return server

    setenv(AWS_ACCESS_KEY_ID="id", AWS_SECRET_ACCESS_KEY="SECRET")
    return start


@pytest.fixture
def configure(setenv, tmp_path):
    def write(text):
        (tmp_path / "config").write_text(text)
        setenv(AWS_CONFIG_FILE=tmp_path / "config")

    return write


def page(keys, token=None):
    entries = "".join(f"<Contents><Key>{escape(key)}</Key><Size>1</Size></Contents>" for key in keys)
    more = (
        f"<IsTruncated>true</IsTruncated><NextContinuationToken>{escape(token)}</NextContinuationToken>"
        if token
        else ""
    )
    return Reply(
        200, f'<?xml version="1.0"?>\n<ListBucketResult xmlns="a/b">{entries}{more}</ListBucketResult>'.encode()
    )


def as_botocore_sees(request):
    """Built from the decoded path and query, so that it escapes them itself."""
    names = re.search("SignedHeaders=([^,]*)", request.headers["authorization"])[1].split(";")
    assert {name for name in request.headers if name.startswith(("x-", "if-", "host"))} <= set(names)
    url = f"http://{request.headers['host']}{percent_encode(request.path, safe='/~')}"
    return AWSRequest(request.method, url, {name: request.headers[name] for name in names}, params=request.query)


@pytest.mark.parametrize("secret, token", [("short", None), ("long/+" * 20, "to+ken/ x  y=")], ids=["plain", "token"])
def test_signs_as_botocore_does(open_backend, mock, setenv, secret, token):
    setenv(AWS_SECRET_ACCESS_KEY=secret, AWS_SESSION_TOKEN=token, AWS_REGION="eu-west-3")
    odd = ["".join(map(chr, range(33, 127))).replace("/", ""), "a b+c%2B=", "é/日本/😀", "~-._"]

    def answer(request):
        if "list-type" in request.query:
            return page([], dict(itertools.pairwise([None, *odd])).get(request.query.get("continuation-token")))
        return Reply(200, b"<DeleteResult/>", {"etag": '"a"'})

    server = mock(answer)
    backend = open_backend("s3://bucket/a+b =é")
    for key in odd:
        backend.put(key, key.encode())
        backend.put_if(key, b"", '"tag"')
        backend.get(key, 1, 2)
        backend.fresh(key, unless='"tag"')
        backend.remove(key)
    backend.list(odd[0])
    backend.remove(*odd)

    assert [request.path for request in server.requests[:20:5]] == [f"/bucket/a+b =é/{key}" for key in odd]
    assert [request.query["continuation-token"] for request in server.requests[21:25]] == odd
    deleted = ElementTree.fromstring(server.requests[-1].body).findall("{*}Object/{*}Key")
    assert [key.text for key in deleted] == [f"a+b =é/{key}" for key in odd]
    assert (
        base64.b64decode(server.requests[-1].headers["content-md5"]) == hashlib.md5(server.requests[-1].body).digest()
    )
    for request in server.requests:
        assert request.headers["x-amz-content-sha256"] == hashlib.sha256(request.body).hexdigest()
        assert request.headers.get("x-amz-security-token") == token
        assert request.target.partition("?")[2] == percent_encode_sequence(sorted(request.query.items()))
        signer, theirs = S3SigV4Auth(Credentials("id", secret, token), "s3", "eu-west-3"), as_botocore_sees(request)
        theirs.context["timestamp"] = request.headers["x-amz-date"]
        signature = signer.signature(signer.string_to_sign(theirs, signer.canonical_request(theirs)), theirs)
        signer._inject_signature_to_request(theirs, signature)
        assert request.headers["authorization"] == theirs.headers["Authorization"]


SERVICES = (
    "[default]\nendpoint_url = http://profile\nservices = own\n[services own]\ns3 =\n  endpoint_url = http://service"
)


@pytest.mark.parametrize(
    "bucket, variables, config, url",
    [
        ("bucket", {}, "", "https://bucket.s3.us-east-1.amazonaws.com"),
        ("a.b.c", {}, "[default]\nregion: eu-west-1", "https://s3.eu-west-1.amazonaws.com/a.b.c"),
        (
            "Old_One",
            {"AWS_DEFAULT_REGION": "cn-north-1"},
            "[default]\nregion=x",
            "https://s3.cn-north-1.amazonaws.com.cn/Old_One",
        ),
        ("bucket", {"AWS_REGION": "eu-isoe-west-1"}, "", "https://bucket.s3.eu-isoe-west-1.cloud.adc-e.uk"),
        ("bucket", {"AWS_REGION": "us-isof-east-1"}, "", "https://bucket.s3.us-isof-east-1.csp.hci.ic.gov"),
        ("bucket", {"AWS_REGION": "a", "AWS_DEFAULT_REGION": "b"}, "", "https://bucket.s3.a.amazonaws.com"),
        (
            "bucket",
            {"AWS_USE_FIPS_ENDPOINT": "True"},
            "[default]\nuse_dualstack_endpoint=true",
            "https://bucket.s3-fips.dualstack.us-east-1.amazonaws.com",
        ),
        ("bucket", {}, "[default]\ns3=\n use_accelerate_endpoint=true", "https://bucket.s3-accelerate.amazonaws.com"),
        (
            "bucket",
            {"AWS_PROFILE": "a b"},
            '# c\r\n[profile "a b"]\r\ns3 =\r\n\taddressing_style = path\r\nREGION = r\r\n',
            "https://s3.r.amazonaws.com/bucket",
        ),
        ("bucket", {}, "[default]\nendpoint_url = http://profile:81/base/", "http://profile:81/base/bucket"),
        ("bucket", {}, "[default]\ns3 =\n endpoint_url = http://plugin", "http://plugin/bucket"),
        ("bucket", {}, SERVICES, "http://service/bucket"),
        ("bucket", {"AWS_ENDPOINT_URL": "http://all"}, SERVICES, "http://all/bucket"),
        ("bucket", {"AWS_ENDPOINT_URL": "http://all", "AWS_ENDPOINT_URL_S3": "http://s3"}, "", "http://s3/bucket"),
        (
            "bucket",
            {"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"},
            SERVICES,
            "https://bucket.s3.us-east-1.amazonaws.com",
        ),
        (
            "bucket",
            {"AWS_ENDPOINT_URL": "http://127.0.0.1"},
            "[default]\ns3=\n addressing_style=virtual",
            "http://127.0.0.1/bucket",
        ),
    ],
    ids=range(16),
)
def test_chooses_its_endpoint(open_backend, setenv, configure, bucket, variables, config, url):
    """Nothing is sent."""
    configure(config)
    setenv(**{"AWS_ENDPOINT_URL": None} | variables)
    assert open_backend(f"s3://{bucket}/a").call("endpoint") == [f"s3://{bucket}/a at {url}"]


@pytest.mark.parametrize(
    "variables, config, complaint",
    [
        ({"AWS_ENDPOINT_URL": "localhost:9000"}, "", "AWS_ENDPOINT_URL is 'localhost:9000'; write it as https://"),
        ({"AWS_ENDPOINT_URL_S3": "http://id:SECRET@localhost"}, "", "no user"),
        ({"AWS_REGION": "a.b/"}, "", "not a region"),
        ({"AWS_MAX_ATTEMPTS": "0"}, "", "AWS_MAX_ATTEMPTS is '0'"),
        ({"AWS_PROFILE": "prod"}, "[prod]\n[profile prd]", r"no \[profile prod\].*did you mean 'prd'"),
        ({}, "[default]\nSECRET", "line 2 of .*config"),
        ({}, "key = SECRET", "line 1"),
        ({}, "[default]\nservices = none", r"\[services none\]"),
        ({}, "[default]\ns3 =\n addressing_style = host", "auto, path or virtual"),
    ],
    ids=range(9),
)
def test_a_wrong_setting_is_named_at_first_use(open_backend, setenv, configure, variables, config, complaint):
    configure(config)
    setenv(**variables)
    backend = open_backend("s3://bucket")
    assert backend.call("location")
    with pytest.raises(Failure, match=f"ArgumentError.*{complaint}") as caught:
        backend.call("endpoint")
    assert "SECRET" not in str(caught.value)


def test_names_the_bucket_in_the_host_if_told_to(open_backend, mock, setenv, configure):
    server = mock(page([]))
    configure("[default]\ns3 =\n  addressing_style = virtual")
    setenv(AWS_ENDPOINT_URL=f"http://localhost:{server.port}")
    backend = open_backend("s3://bucket")
    backend.get("root")
    backend.list("packs")
    host = f"bucket.localhost:{server.port}"
    assert [(request.headers["host"], request.path) for request in server.requests] == [(host, "/root"), (host, "/")]


@pytest.mark.parametrize("status", [301, 400])
def test_learns_the_buckets_region_and_follows_no_redirect(open_backend, mock, serve, status):
    elsewhere = serve(STORED)
    moved = Reply(301, b"", {"x-amz-bucket-region": "ap-south-1", "location": elsewhere.url})
    malformed = s3_error(400, "AuthorizationHeaderMalformed", more="<Region>ap-south-1</Region>")
    server = mock(moved if status == 301 else malformed, STORED, Reply(307, b"", {"location": elsewhere.url}))
    backend = open_backend("s3://bucket")
    assert backend.put("a", bytes(5000)) == 5000
    with pytest.raises(Failure, match=r"307.*AWS_REGION"):
        backend.get("a")
    assert [request.headers["authorization"].split("/")[2] for request in server.requests] == [
        "us-east-1",
        *["ap-south-1"] * 2,
    ]
    assert not elsewhere.requests


def test_asks_the_bucket_for_a_region_that_the_refusal_does_not_name(open_backend, mock, setenv):
    refusal = s3_error(400, "IllegalLocationConstraintException")
    server = mock(refusal, Reply(400, b"", {"x-amz-bucket-region": "eu-west-1"}), STORED, refusal)
    setenv(AWS_REGION="af-south-1")
    backend = open_backend("s3://bucket")
    backend.put("a", b"")
    assert (server.requests[1].method, server.requests[1].path) == ("HEAD", "/bucket")
    assert "/eu-west-1/" in server.requests[2].headers["authorization"]
    with pytest.raises(Failure, match=r"400 IllegalLocation.*check AWS_REGION"):
        backend.put("a", b"")


def test_sends_an_md5_once_a_bucket_with_object_lock_asks(open_backend, mock):
    def locked(request):
        if request.headers.get("content-md5") == base64.b64encode(hashlib.md5(request.body).digest()).decode():
            return STORED
        return s3_error(400, "InvalidRequest", "Content-MD5 OR x-amz-checksum- HTTP header is required")

    server = mock(locked)
    backend = open_backend("s3://bucket")
    assert backend.put("a", b"pack") == 4
    assert backend.put_if("root", b"root", '"old"') == '"new"'
    assert ["content-md5" in request.headers for request in server.requests] == [False, True, True]


def test_an_archived_object_is_not_blamed_on_a_permission(open_backend, mock):
    mock(s3_error(403, "InvalidObjectState"))
    with pytest.raises(Failure, match="restore the object"):
        open_backend("s3://bucket").get("a")


def test_signs_by_the_servers_clock_once_that_complains(open_backend, mock):
    skewed = s3_error(403, "RequestTimeTooSkewed")
    skewed.headers["date"] = email.utils.formatdate(10**9, usegmt=True)
    server = mock(skewed, STORED)
    open_backend("s3://bucket").put("a", b"")
    assert server.requests[1].headers["x-amz-date"].startswith(time.strftime("%Y%m%dT%H", time.gmtime(10**9)))


def test_errors_of_a_real_server_say_what_to_do(open_backend, s3, minio, setenv):
    def failure(location):
        with pytest.raises(Failure, match=minio.url) as caught:
            open_backend(location).put_if("root", bytes(3 << 20))
        return caught.value.status, caught.value.code, str(caught.value)

    status, code, message = failure("s3://absent/a")
    assert (status, code) == (404, "NoSuchBucket")
    assert "'s3://absent/a/root'" in message and "create the bucket" in message
    setenv(AWS_SECRET_ACCESS_KEY="WRONG")
    status, code, message = failure(s3)
    assert (status, code) == (403, "SignatureDoesNotMatch")
    assert "key from AWS_ACCESS_KEY_ID" in message and "WRONG" not in message
    setenv(AWS_ACCESS_KEY_ID=None)
    assert "no key was found; set AWS_PROFILE" in failure(s3)[2]


def test_reads_a_public_bucket_without_a_key(open_backend, s3, minio, setenv):
    location = minio.public_location()
    open_backend(location).put("a", b"public")
    setenv(AWS_ACCESS_KEY_ID=None, AWS_SECRET_ACCESS_KEY=None)
    assert open_backend(location).get("a") == b"public"


def test_a_servers_words_are_made_safe(open_backend, mock, setenv):
    setenv(AWS_SESSION_TOKEN="TOKEN")
    mock(s3_error(403, "AccessDenied", "TOKEN &amp; SECRET&#27;[2J" + "x" * 5000))
    with pytest.raises(Failure, match=r"403 AccessDenied \(\"\*\*\* & \*\*\*.*s3:ListBucket") as caught:
        open_backend("s3://bucket").get("a")
    assert "\x1b" not in str(caught.value) and len(str(caught.value)) < 1000


@pytest.mark.parametrize(
    "first",
    [
        s3_error(503, "SlowDown"),
        s3_error(400, "RequestTimeout"),
        s3_error(409, "OperationAborted"),
        s3_error(200, "InternalError"),
        Reply(0),
        Reply(0, stall=True),
    ],
    ids=range(6),
)
def test_a_put_is_repeated_and_counted_once(open_backend, mock, setenv, first):
    setenv(MSTORE_TIMEOUT=1 if first.stall else None)
    server = mock(first, STORED)
    assert open_backend("s3://bucket").put("a", bytes(600_000)) == 600_000
    assert [len(request.body) for request in server.requests] == [600_000] * 2


def test_attempts_are_as_the_settings_say(open_backend, mock, setenv):
    server = mock(s3_error(500, "InternalError"))
    setenv(AWS_MAX_ATTEMPTS=2)
    with pytest.raises(Failure, match="500 InternalError"):
        open_backend("s3://bucket").put_if("root", b"", '"old"')
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    "reply",
    [s3_error(412, "PreconditionFailed"), s3_error(409, "ConditionalRequestConflict"), s3_error(404, "NoSuchKey")],
    ids=range(3),
)
def test_a_lost_race_is_a_refusal(open_backend, mock, reply):
    server = mock(reply, Reply(404))
    assert open_backend("s3://bucket").put_if("root", b"", '"old"') is None
    assert [request.method for request in server.requests] == ["PUT"] + ["HEAD"] * (reply.status == 412)


def test_a_write_whose_answer_is_lost_is_not_claimed_or_made_twice(open_backend, s3, proxy):
    backend = open_backend(s3)
    tag = backend.put_if("root", b"one")
    lost = len(proxy.requests)
    proxy.fault = lambda request: "lost" if request.number == lost else None
    assert backend.put_if("root", b"two", tag) is None
    assert backend.fresh("root")[0] == b"two"


def test_a_service_without_conditions_is_unsupported(open_backend, mock):
    server = mock(s3_error(501, "NotImplemented"))
    with pytest.raises(Failure, match=r"UnsupportedError.*501 NotImplemented.*conditional writes"):
        open_backend("s3://bucket").put_if("root", b"", '"old"')
    assert len(server.requests) == 1


@pytest.mark.parametrize("heeds_bare_tags", [True, False])
def test_leaves_out_the_quotes_for_a_server_that_refuses_them(open_backend, s3, proxy, heeds_bare_tags):
    def like_ceph(request):
        if request.headers.get("if-match", "").startswith('"'):
            return s3_error(412, "PreconditionFailed")
        return STORED if "if-match" in request.headers and not heeds_bare_tags else None

    proxy.fault = like_ceph
    backend = open_backend(s3)
    first = backend.put_if("root", b"one")
    if not heeds_bare_tags:
        with pytest.raises(Failure, match=r"UnsupportedError.*ignores If-Match"):
            backend.put_if("root", b"two", first)
        return
    second = backend.put_if("root", b"two", first)
    proxy.requests.clear()
    assert backend.put_if("root", b"stale", first) is None
    assert backend.put_if("root", b"three", second)
    assert len(proxy.requests) == 2


def test_speaks_to_google_in_its_own_terms(open_backend, mock):
    generation = 0

    def like_google(request):
        nonlocal generation
        status = 200 if generation else 404
        if request.method == "PUT":
            assert not [name for name in request.headers if name.startswith(("x-amz-", "if-"))]
            signer, theirs = S3SigV4Auth(None, "", ""), as_botocore_sees(request)
            theirs.data = request.body
            date = request.headers["x-goog-date"]
            scope = [date[:8], "us-east-1", "storage", "goog4_request"]
            digest = hashlib.sha256(signer.canonical_request(theirs).encode()).hexdigest()
            key = b"GOOG4SECRET"
            for part in [*scope, "\n".join(["GOOG4-HMAC-SHA256", date, "/".join(scope), digest])]:
                key = hmac.digest(key, part.encode(), "sha256")
            assert re.fullmatch(
                f"GOOG4-HMAC-SHA256 Credential=id/{'/'.join(scope)}, .*={key.hex()}", request.headers["authorization"]
            )
            status = 200 if request.headers["x-goog-if-generation-match"] == str(generation) else 412
            generation += status == 200
        elif request.headers.get("if-none-match") == f'"e{generation}"':
            status = 304
        return Reply(
            status, b"", {"x-guploader-uploadid": "1", "etag": f'"e{generation}"', "x-goog-generation": str(generation)}
        )

    mock(like_google)
    backend = open_backend("s3://bucket")
    first = backend.put_if("root", b"one")
    assert backend.put_if("root", b"rival") is None
    assert backend.fresh("root") == (b"", first)
    assert backend.fresh("root", unless=first) == ("unchanged", first)
    assert backend.put_if("root", b"two", first)
    assert backend.put_if("root", b"stale", first) is None


def test_a_listing_survives_a_bad_page_and_keeps_to_its_folder(open_backend, mock):
    whole = page(["p/packs/b&"], "next")
    mock(
        page(["p/packs/", "p/packs/a", "p/packs/a/deeper", "p/packs/.."], "more"),
        Reply(200, whole.body[:-5]),
        whole,
        page([]),
    )
    assert open_backend("s3://bucket/p").list("packs") == {"packs/a": 1, "packs/b&": 1}


@pytest.mark.parametrize(
    "answer, complaint",
    [
        (page([], "same"), "no progress"),
        (lambda request: page(["packs/a"], str(request.number)), "no progress"),
        pytest.param(lambda request: page([], str(request.number)), "no progress", marks=pytest.mark.long),
        (page(["root"]), "'root', which was not asked for"),
        (Reply(200, b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"), "ListObjectsV2"),
        (Reply(200, page(["packs/a"]).body.replace(b">1<", b">-1<")), "not as S3 does"),
        (Reply(200, b"<html>Sign in</html>"), "not as S3 does"),
        (Reply(200, b"<a>" * 100_000), "not as S3 does"),
        (Reply(200, b'<!DOCTYPE a [<!ENTITY b "c">]><ListBucketResult>&b;</ListBucketResult>'), "not as S3 does"),
        (Reply(200, bytes(17 << 20)), "longer than"),
    ],
    ids=range(10),
)
def test_a_hostile_listing_ends(open_backend, mock, setenv, answer, complaint):
    mock(answer)
    setenv(AWS_MAX_ATTEMPTS=2)
    with pytest.raises(Failure, match=f"RemoteError.*{complaint}"):
        open_backend("s3://bucket").list("packs")


def test_deletes_in_batches_and_singly_what_they_leave(open_backend, mock):
    left = b"<DeleteResult><Error><Key>7</Key></Error><Error><Key>root</Key></Error></DeleteResult>"
    server = mock(Reply(200, left), Reply(200, b"<DeleteResult/>"), s3_error(403, "AccessDenied"))
    with pytest.raises(Failure, match=r"cannot delete 's3://bucket/7'.*s3:DeleteObject"):
        open_backend("s3://bucket").remove(*map(str, range(1500)))
    assert [request.body.count(b"<Key>") for request in server.requests] == [1000, 500, 0]


def test_deletes_singly_where_there_are_no_batches(open_backend, mock):
    server = mock(s3_error(501, "NotImplemented"), Reply(404), Reply(204))
    open_backend("s3://bucket").remove("a", "b")
    assert sorted((request.method, unquote(request.target)) for request in server.requests[1:]) == [
        ("DELETE", "/bucket/a"),
        ("DELETE", "/bucket/b"),
    ]
