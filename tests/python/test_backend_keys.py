"""Where the S3 back end gets its key. Mocks on this host play every service."""

import datetime
import json
import re
import shlex
import time
from urllib.parse import parse_qsl

import pytest
import servers
from backends import Failure
from servers import Reply, s3_error


def key(name, seconds=3600, token="Token"):
    zone = datetime.timezone(datetime.timedelta(hours=-7, minutes=-30))
    expiry = datetime.datetime.fromtimestamp(time.time() + seconds, zone).isoformat()
    return {"AccessKeyId": name, "SecretAccessKey": "SECRET", token: f"TOKEN-{name}", "Expiration": expiry}


def as_json(*arguments):
    return lambda request: Reply(200, json.dumps(key(*arguments)).encode())


def assumed(request):
    fields = "".join(f"<{name}>{value}</{name}>" for name, value in key("web", token="SessionToken").items())
    action = "AssumeRoleWithWebIdentity"
    return Reply(
        200,
        f"<{action}Response><{action}Result><Credentials>{fields}</Credentials></{action}Result></{action}Response>".encode(),
    )


def instance(request):
    if request.method == "PUT":
        return Reply(200 if "x-aws-ec2-metadata-token-ttl-seconds" in request.headers else 400, b"session")
    if request.headers.get("x-aws-ec2-metadata-token") != "session":
        return Reply(401)
    roles = "/latest/meta-data/iam/security-credentials/"
    return {roles: Reply(200, b"trainer\n"), roles + "trainer": as_json("instance")(request)}[request.path]


def signer_of(request):
    found = re.search("Credential=([^/]*)", request.headers.get("authorization", ""))
    return found[1] if found else "nobody"


@pytest.fixture
def bucket(serve, setenv, tmp_path):
    """Gives, as each object, the id and token that asked for it. It turns down the ids in `expired`."""

    def answer(request):
        if signer_of(request) in server.expired:
            return s3_error(403, "AccessDenied") if signer_of(request) == "nobody" else s3_error(400, "ExpiredToken")
        return Reply(200, f"{signer_of(request)} {request.headers.get('x-amz-security-token', '')}".strip().encode())

    server = serve(answer)
    server.expired = set()
    (tmp_path / ".aws").mkdir()
    setenv(HOME=tmp_path, AWS_CONFIG_FILE=None, AWS_SHARED_CREDENTIALS_FILE=None)
    setenv(AWS_ENDPOINT_URL_S3=server.url)
    return server


@pytest.fixture
def on_instance(serve, setenv):
    def start(*replies):
        server = serve(*replies)
        setenv(AWS_EC2_METADATA_SERVICE_ENDPOINT=server.url + "/")
        setenv(AWS_EC2_METADATA_DISABLED=None)
        return server

    return start


def test_takes_the_first_source_in_the_aws_commands_order(open_backend, bucket, serve, setenv, on_instance, tmp_path):
    def used():
        return open_backend("s3://bucket").get("a").decode()

    def static(name):
        return f"aws_access_key_id = {name}\naws_secret_access_key = SECRET\n"

    config, credentials = tmp_path / ".aws/config", tmp_path / ".aws/credentials"
    config.write_text(f"[default]\n{static('other')}[profile mine]\n")
    setenv(AWS_PROFILE="mine")
    assert used() == "nobody"
    on_instance(instance)
    assert used() == "instance TOKEN-instance"
    setenv(AWS_CONTAINER_CREDENTIALS_FULL_URI=serve(as_json("container")).url)
    assert used() == "container TOKEN-container"
    config.write_text(config.read_text() + static("config"))
    assert used() == "config"
    printed = json.dumps(key("process", token="SessionToken") | {"Version": 1})
    config.write_text(config.read_text() + f"credential_process = echo {shlex.quote(printed)}\n")
    assert used() == "process TOKEN-process"
    credentials.write_text(f"[mine]\n{static('file')}aws_session_token = a=b#c\n")
    assert used() == "file a=b#c"
    (tmp_path / "jwt").write_text("JWT")
    setenv(AWS_WEB_IDENTITY_TOKEN_FILE=tmp_path / "jwt", AWS_ROLE_ARN="arn", AWS_ENDPOINT_URL_STS=serve(assumed).url)
    assert used() == "web TOKEN-web"
    setenv(AWS_ACCESS_KEY_ID="variable", AWS_SECRET_ACCESS_KEY="SECRET", AWS_SESSION_TOKEN="token\n")
    assert used() == "variable token"


def test_a_web_identity_is_read_again_for_each_renewal(open_backend, bucket, serve, setenv, tmp_path):
    refusal = (
        b"<ErrorResponse><Error><Code>InvalidIdentityToken</Code><Message>Not JWT+2</Message></Error></ErrorResponse>"
    )
    service = serve(s3_error(400, "IDPCommunicationError"), assumed, Reply(400, refusal))
    setenv(AWS_ENDPOINT_URL_STS=service.url)
    (tmp_path / ".aws/config").write_text(
        f"[default]\nrole_arn = arn:role/a\nweb_identity_token_file = {tmp_path}/jwt\nrole_session_name = job"
    )
    backend = open_backend("s3://bucket")
    with pytest.raises(Failure, match="jwt' cannot be read"):
        backend.get("a")
    (tmp_path / "jwt").write_text("JWT+1\n")
    assert backend.get("a") == backend.get("b") == b"web TOKEN-web"
    assert dict(parse_qsl(service.requests[1].body.decode())) == {
        "Action": "AssumeRoleWithWebIdentity",
        "Version": "2011-06-15",
        "RoleArn": "arn:role/a",
        "RoleSessionName": "job",
        "WebIdentityToken": "JWT+1",
    }
    (tmp_path / "jwt").write_text("JWT+2")
    bucket.expired = {"web"}
    with pytest.raises(Failure, match=rf"role 'arn:role/a' at {service.url}.*400 InvalidIdentityToken.*Not \*\*\*"):
        backend.get("a")


def test_a_containers_agent_gets_its_token_and_no_proxy(open_backend, bucket, serve, setenv, tmp_path):
    agent, proxy = serve(Reply(503), as_json("container")), serve(Reply(200, b"proxied"))
    (tmp_path / "token").write_text("from file\n")
    setenv(AWS_CONTAINER_CREDENTIALS_FULL_URI=agent.url + "/v1?id=1", AWS_CONTAINER_AUTHORIZATION_TOKEN="plain")
    open_backend("s3://bucket").get("a")
    setenv(
        AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=tmp_path / "token", http_proxy=proxy.url, no_proxy=None, NO_PROXY=None
    )
    assert open_backend("s3://bucket").get("a") == b"proxied"
    seen = [(request.target, request.headers["authorization"]) for request in agent.requests[1:]]
    assert seen == [("/v1?id=1", "plain"), ("/v1?id=1", "from file")]

    # A name that is not on the list, though it leads to the same mock.
    setenv(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"http://agent.localhost:{agent.port}")
    with pytest.raises(Failure, match=r"ArgumentError.*FULL_URI must lead"):
        open_backend("s3://bucket").get("a")


@pytest.mark.parametrize(
    "replies, old_way_disabled, expected",
    [
        ([Reply(503), instance], None, b"instance TOKEN-instance"),
        ([Reply(405), Reply(200, b"trainer"), as_json("old")], None, b"old TOKEN-old"),
        ([Reply(0, stall=True), Reply(200, b"trainer"), as_json("old")], None, b"old TOKEN-old"),
        ([Reply(405), Reply(200, b"trainer"), as_json("old")], "true", b"nobody"),
        ([instance, Reply(404)], None, b"nobody"),
        ([Reply(200, b"<html>\n")], None, b"nobody"),
    ],
    ids=["throttled", "old way", "hop limit", "old way disabled", "no role", "another service"],
)
def test_an_instances_role(open_backend, bucket, on_instance, setenv, replies, old_way_disabled, expected):
    on_instance(*replies)
    setenv(AWS_EC2_METADATA_V1_DISABLED=old_way_disabled)
    assert open_backend("s3://bucket").get("a") == expected


def test_a_host_that_is_no_instance_goes_unsigned(open_backend, bucket, on_instance, setenv):
    service = on_instance(instance)
    setenv(AWS_EC2_METADATA_DISABLED="true")
    assert open_backend("s3://bucket").get("a") == b"nobody"
    assert not service.requests
    with servers.closed_port() as url:
        setenv(AWS_EC2_METADATA_SERVICE_ENDPOINT=url, AWS_EC2_METADATA_DISABLED=None)
        assert open_backend("s3://bucket").get("a") == b"nobody"


def test_looks_again_when_an_unsigned_request_is_refused(open_backend, bucket, on_instance):
    on_instance(Reply(0), instance)
    bucket.expired = {"nobody"}
    assert open_backend("s3://bucket").get("a") == b"instance TOKEN-instance"


def test_an_expired_key_is_replaced_from_its_file(open_backend, bucket, tmp_path):
    def write(name):
        (tmp_path / ".aws/credentials").write_text(f"[default]\naws_access_key_id={name}\naws_secret_access_key=SECRET")

    write("first")
    backend = open_backend("s3://bucket")
    assert backend.get("a") == b"first"
    bucket.expired = {"first"}
    with pytest.raises(Failure, match=r"400 ExpiredToken.*profile 'default' in .*credentials'; renew"):
        backend.get("a")
    write("second")
    assert backend.get("a") == b"second"
    assert len(bucket.requests) == 4


def test_many_requests_share_one_renewal(open_backend, bucket, serve, setenv):
    agent = serve(as_json("first"), as_json("second"))
    setenv(AWS_CONTAINER_CREDENTIALS_FULL_URI=agent.url)
    plain = bucket.answer
    bucket.answer = lambda request: Reply(501) if request.method == "POST" else plain(request)
    bucket.expired = {"first"}
    open_backend("s3://bucket").remove(*"abcdefghijklmnop")
    assert len(agent.requests) == 2
    assert sum(signer_of(request) == "second" for request in bucket.requests) == 16


def test_renews_before_expiry_and_rides_out_a_failure_to(open_backend, bucket, serve, setenv):
    agents = [serve(as_json("first", 5), as_json("second")), serve(as_json("first", 5), Reply(403))]
    backends = []
    for agent in agents:
        setenv(AWS_CONTAINER_CREDENTIALS_FULL_URI=agent.url)
        backends.append(open_backend("s3://bucket"))
        assert backends[-1].get("a") == b"first TOKEN-first"
    deadline = time.time() + 3
    while any(len(agent.requests) < 2 for agent in agents):
        started = time.time()
        used = [backend.get("a").split()[0] for backend in backends]
        assert started < deadline or all(len(agent.requests) == 2 for agent in agents)
        time.sleep(0.1)
    assert used == [b"second", b"first"]


@pytest.mark.parametrize(
    "profile, complaint",
    [
        (
            "sso_session = work",
            "UnsupportedError.*SSO.*aws configure export-credentials --format process --profile default",
        ),
        ("role_arn = arn\nsource_profile = other", "UnsupportedError.*assumes a role.*export-credentials"),
        ("aws_access_key_id = id", "ArgumentError.*no aws_secret_access_key"),
        (
            "aws_access_key_id = id\naws_secret_access_key = a\naws_session_token = SECRET\n  more",
            "ArgumentError.*line break",
        ),
        ("web_identity_token_file = jwt", "ArgumentError.*AWS_ROLE_ARN"),
        ("credential_process = echo 'SECRET", "ArgumentError.*quote open"),
        ("credential_process = ./absent SECRET", "'./absent' of the profile 'default'.*No such file"),
        ("credential_process = sh -c 'echo SECRET; exit 3'", "exited with status 3"),
        ("credential_process = echo SECRET", "not a JSON object"),
        ("credential_process = yes SECRET", "more than 1 MiB"),
        (r'credential_process = echo "{\"Version\": 2}"', "Version is not 1"),
        (r"credential_process = echo {\"SecretAccessKey\":\ \"SECRET\"}", "lacks AccessKeyId"),
        (f"credential_process = echo '{json.dumps(key('a') | {'Expiration': 'soon'})}'", "Expiration"),
    ],
    ids=range(13),
)
def test_a_source_that_fails_is_named(open_backend, bucket, tmp_path, profile, complaint):
    (tmp_path / ".aws/config").write_text(f"[default]\n{profile}\n")
    with pytest.raises(Failure, match=complaint) as caught:
        open_backend("s3://bucket").get("a")
    assert "SECRET" not in str(caught.value)
    assert not bucket.requests


@pytest.mark.parametrize(
    "mood, timeout, complaint", [("interrupted", 86400, "interrupted"), ("calm", 0.01, "did not finish")]
)
def test_a_process_that_hangs_is_ended(open_backend, bucket, setenv, tmp_path, mood, timeout, complaint):
    (tmp_path / ".aws/config").write_text("[default]\ncredential_process = sleep 600")
    setenv(MSTORE_TIMEOUT=timeout)
    backend = open_backend("s3://bucket")
    backend.mood = mood
    with pytest.raises(Failure, match=complaint):
        backend.get("a")
    with open(f"/proc/{backend.process.pid}/task/{backend.process.pid}/children") as children:
        assert not children.read()
