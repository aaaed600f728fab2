"""Settings as users really write them. Nothing here connects to anything."""

import base64

import pytest

from triode.pipeline.sandbox.registries import Registry, authorization_for, find_registries
from triode.pipeline.sandbox.tool_settings import (
    holds_credential,
    variables_without_credentials,
    without_credentials,
)

SECRET = "hunter2"
PAIR = base64.b64encode(b"me:hunter2").decode()
BASIC, BEARER = f"Basic {PAIR}", f"Bearer {SECRET}"
URL = "https://m.test/repo"
MAVEN = f"""<?xml version="1.0"?><settings xmlns="urn:maven"><!-- was {SECRET} -->
<servers><server><id>corp</id>%s</server></servers><offline>false</offline>
<mirrors><mirror><id>corp</id><mirrorOf>*</mirrorOf><url>{URL}</url></mirror></mirrors></settings>"""
HEADER = f"<property><name>Authorization</name><value>{BEARER}</value></property>"

FILES = [
    ("pip", "[global]\r\nindex-url = https://me:hunter2@m.test/repo/simple\r\n", BASIC),
    ("pip", "[install]\nextra_index_url:\n  https://me:hunter%32@m.test/repo/+simple/\n", BASIC),
    ("uv", '[[index]]\nurl = "https://me:hunter2@m.test/repo/simple"\ndefault = true', BASIC),
    ("npm", f"registry={URL}/\n//m.test/repo/:_authToken={SECRET}\n; old {SECRET}", BEARER),
    ("npm", f'@a:registry = "{URL}"\n//m.test/repo/:_auth = "{PAIR}"', BASIC),
    (
        "npm",
        f"registry={URL}\n//m.test/repo/:username=me\n//m.test/repo/:_password=aHVudGVyMg==",
        BASIC,
    ),
    ("npm", f"registry={URL}\n_auth={PAIR}\nalways-auth=true", BASIC),
    ("cargo", f'[registries]\na = {{ index = "sparse+{URL}/index/", token = "{BEARER}" }}', BEARER),
    ("go", "GOPROXY=https://me:hunter2@m.test/repo,direct\nGOFLAGS=-mod=mod", BASIC),
    ("maven", MAVEN % f"<username>me</username><password>{SECRET}</password>", BASIC),
    (
        "maven",
        MAVEN % f"<configuration><httpHeaders>{HEADER}</httpHeaders></configuration>",
        BEARER,
    ),
    ("gradle", f"nexusUrl={URL}\nnexusUser=me\nnexusPassword : {SECRET}", BASIC),
    ("gradle script", f"maven {{ url '{URL}'\n username 'me'\n password = '{SECRET}' }}", BASIC),
]


def found(files=(), **env):
    return [
        each for each in find_registries(env, files, lambda tool: ()).all if not each.is_default
    ]


@pytest.mark.parametrize(("kind", "text", "authorization"), FILES)
def test_a_file_gives_its_registry_and_is_shown_without_the_credential(kind, text, authorization):
    expected = Registry(
        host="m.test", port=443, tls=True, path="/repo/", authorization=authorization
    )
    assert expected in found([(kind, text)])
    shown = without_credentials(kind, text, keep_proxy=False)
    assert holds_credential(kind, text) and URL in shown
    assert not any(secret in shown for secret in ("hunter", PAIR, "aHVudGVyMg"))


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("pip", "index-url = https://me:a/hunter2@m.test/"),
        ("pip", "find-links = https://m.test/?a=b&access_token=hunter2"),
        ("npm", "hunter2"),
        ("yarn", 'npmRegistries: { "//m.test": { npmAuthToken: hunter2 } }'),
        ("yarn", '"//m.test/:_authToken" "hunter2"'),
        ("gradle", "org.gradle.jvmargs=-Xmx2g -Dhttps.proxyPassword=hunter2"),
        ("gradle", "password.prod=a\\\n  hunter2"),
        ("cargo", "[env]\nAPI_KEY = '''\nhunter2'''"),
    ],
)
def test_a_secret_in_an_unusual_place_is_not_shown(kind, text):
    assert SECRET not in without_credentials(kind, text, keep_proxy=True)


def test_other_settings_are_kept_but_not_a_proxy_that_the_sandbox_cannot_reach():
    kept = "ignore-scripts\nalways-auth=true\n@a:registry=https://m.test:8443/@a\n"
    proxy = "https-proxy=http://p.test\n"
    assert not holds_credential("npm", kept + proxy)
    assert without_credentials("npm", kept + proxy, keep_proxy=False) == kept
    assert without_credentials("npm", kept + proxy, keep_proxy=True) == kept + proxy


def test_credentials_are_found_in_variables_and_in_netrc():
    npmrc = "npm", "//m.test/:_authToken=${TOKEN}"
    netrc = (
        "netrc",
        f"machine a.test login x password y\nmachine m.test\n login me password {SECRET}",
    )
    uv = {"UV_INDEX": f"my-own={URL}", "UV_INDEX_MY_OWN_USERNAME": "me"}
    assert found([npmrc], TOKEN=SECRET)[0].authorization == BEARER
    assert [each.authorization for each in found([netrc], GOPROXY=URL)] == [BASIC]
    assert found(UV_INDEX_MY_OWN_PASSWORD=SECRET, **uv)[0].authorization == BASIC
    env = {"PIP_INDEX_URL": "https://me:p@ss@m.test/repo", "DATABASE_URL": "db://me:pw@a.test"}
    assert variables_without_credentials(env) == {"PIP_INDEX_URL": URL}


def test_the_public_registry_counts_only_for_a_tool_that_is_not_set():
    found = find_registries({"PIP_INDEX_URL": URL}, (), lambda tool: [f"{tool}.example"]).all
    public = {each.host for each in found if each.is_default}
    assert public == {"npm.example", "cargo.example", "go.example", "mvn.example"}


@pytest.mark.parametrize("kind", ["pip", "uv", "npm", "cargo", "go", "maven", "gradle", "netrc"])
@pytest.mark.parametrize(
    "text", ["", "<a", "index = 1\nsource = 2\nregistries = {a = 3}", "registry=http://[\n'\udcff"]
)
def test_a_broken_file_names_no_registry(kind, text):
    assert found([(kind, text)]) == []
    without_credentials(kind, text, keep_proxy=False)


@pytest.mark.parametrize(
    ("request_line", "authorized"),
    [
        ("GET /repo/@a%2fb?c=..", True),
        ("HEAD /files/a-1.whl", True),
        ("POST /repo/-/npm/v1/security/advisories/bulk", True),
        ("PUT /repo/a", False),
        ("GET /repo/api/npm/all//auth/scope", False),
        ("GET /repo/api/npm/all/auth/-/auth-1.tgz", True),
        ("TRACE /repo/a", False),
        ("GET /repository", False),
        ("GET /api/user?a.whl", False),
        ("GET /repo/%2e%2e/api", False),
        ("GET /repo/%252e%252e/api", False),
        ("GET /api/user;a.whl", False),
        ("GET http://other.test/repo/a", False),
    ],
)
def test_the_credential_is_only_for_fetching_packages(request_line, authorized):
    registry = Registry(host="m.test", port=443, tls=True, path="/repo/", authorization=BASIC)
    assert bool(authorization_for([registry], *request_line.split())) == authorized


def test_a_password_that_maven_encrypted_is_read():
    master = "<master>{77vQpYid0IsHsx+isBsBp4ntS1aDz/9v3fbLMSiY7II=}</master>"
    password = "<password>{z/mmZRlIdBMHAdL1/q7vTun4T9wHQqdmXU3IaYEJAbk=}</password>"
    files = [("maven", MAVEN % f"<username>me</username>{password}"), ("maven security", master)]
    assert [each.authorization for each in found(files)] == [BASIC]
