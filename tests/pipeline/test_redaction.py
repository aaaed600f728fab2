import base64
import json
import sysconfig
from pathlib import Path

import pytest

from tests.support.secrets import made_up, pieces_shown, placeholders, private_key
from triode.actors.tools.capture import Capture
from triode.pipeline.known_secrets import (
    looks_secret,
    secrets_in_env_file,
    secrets_in_tool_settings,
)
from triode.pipeline.protocol.items import Change, ChangeKind, FileChange
from triode.pipeline.redaction import Redactor, StreamRedactor

R, HELD = made_up(1, 40), made_up(2)
KEY, KEY_LINES = private_key(3)


def redactor(env_file=f"API_KEY={HELD}"):
    return Redactor(lambda: b"key").knowing(secrets_in_env_file(env_file))


FORMS = [
    ("key: {}.", f"sk-ant-api03-{R}"),
    ('Stripe("{}")', f"sk_live_{R}"),
    ("\x1b[1m{}\x1b[0m", f"ghp_{R}"),
    (r'"a\n{}"', f"glpat-{R}"),
    ("id {} ", f"AKIA{R[:16].upper()}"),
    ("{}\n", f"eyJ{R}.eyJ{R}.{R}"),
    ("origin\thttps://me:{}@example.com/a.git (fetch)", "hunter2"),
    ("origin\thttps://{}@example.com/a.git (push)", R),
    ("redis://:{}@cache:6379", "p@ss!w0rd"),
    ("GET https://a.example/?page=2&access_token={}&b=1", R),
    ("Server=x;Password={};Pooling=true", "Tr0ub4dor"),
    ("host=x password={} dbname=y", "Tr0ub4dor"),
    ("jdbc:mysql://db/a?user=me&password={}", "Tr0ub4dor"),
    ("> Authorization: Bearer {}\r\n", R),
    ('export OTHER_API_KEY="{}"\n', R),
    ("x{}y", HELD),
    ("SMTP_PASS='{}'\n", "p@ss w0rd#Zq81$x"),
    ("../shop/.env:2:DB_PASSWORD={}\r\n", "sunshine"),
    ("     3\tDB_PASSWORD={} # ours\n", "sunshine"),
    ("      - POSTGRES_PASSWORD={}\n", "sunshine"),
    ('+export JWT_SECRET="{}"\n', "correct horse battery"),
    ("SECRET_KEY={}\n", "django-insecure-k3(x9,q7w2e5r8t1;z)a#b4"),
    ("docker run -e DB_PASSWORD={} app", "hunter2222"),
    ("db:\n  password: {}\n", "Hh72kkLm09x"),
    ('{{"client_secret": "{}", "a": 1}}', "Jj72kkLm09xQ81zzP"),
    ("a.ini:3:password = {}\n", "Ww72kkLm09x"),
    ("{{ apiKey: '{}' }}", "Ww72kkLm09x"),
    ("'db-password' => '{}',", "S3cret!Pw"),
    ("password: {}\n", "kTzQwPlmXbVrYsNa"),
    ("my shop/.env:3:DB_PASSWORD={}\n", "sunshine"),
    ("\x1b[35m.env\x1b[m:\x1b[KDB_PASSWORD={}\n", "sunshine"),
    ("spring.datasource.password={}\n", "Ww72kkLm09x"),
    ("Set-Cookie: sessionid={}; Path=/\n", R),
    ("<password>{}</password>", "Ww72kkLm09x"),
    ('<add key="ClearTextPassword" value="{}" />', "Ww72kkLm09x"),
    ("  - name: DB_PASSWORD\n    value: {}\n", "Ww72kkLm09x"),
    ("define('DB_PASSWORD', '{}');", "Ww72kkLm09x"),
    ("mysql --password {} shop", "Ww72kkLm09x"),
    ("deploy --api-key {}\n", R),
    ("curl -u me:{} https://a.example", "Ww72kkLm09x"),
    ("machine a.example login me password {}\n", "Ww72kkLm09x"),
    ("//a.example/:_auth={}\n", base64.b64encode(b"me:sunshine").decode()),
    ('{{"auth": "{}"}}', base64.b64encode(b"me:sunshine").decode()),
    ("client-key-data: {}\n", base64.b64encode(KEY.encode()).decode()),
    ("@a:registry=https://a.example/{}/team/npm/\n", R[:16]),
    ("--extra-index-url https://a.example/{}/simple\n", R[:20]),
    ("GOPROXY=https://b.example/go,https://a.example/t/{},direct", R),
    ('index = "sparse+https://a.example/{}/cargo/"', R[:16]),
    ("Looking in indexes: https://b.example/simple, https://a.example/{}/simple\n", R[:16]),
]


@pytest.mark.parametrize(("around", "secret"), FORMS)
def test_only_the_secret_is_replaced_wherever_the_text_is_split(around, secret):
    text, hiding = around.format(secret), redactor()
    whole = hiding.redact(text)
    assert whole == around.format(*placeholders(whole)) == hiding.redact(whole)
    for size in (1, 3, 17):
        stream = StreamRedactor()
        shown = [stream.feed(text[n : n + size], hiding) for n in range(0, len(text), size)]
        assert not pieces_shown(
            "".join([*shown, stream.feed("", hiding, final=True)]), secret[-40:]
        )


@pytest.mark.parametrize("secret", [HELD, f"ghp_{R}"])
def test_a_secret_is_found_around_a_coloured_match_and_in_utf_16(secret):
    coloured = f"\x1b[35ma\x1b[m {secret[:2]}\x1b[01;31m\x1b[K{secret[2:9]}\x1b[m{secret[9:]} b"
    shown = redactor().redact(coloured)
    assert shown == "\x1b[35ma\x1b[m {} b".format(*placeholders(shown))
    shown = redactor().redact(f"a {secret} b".encode("utf-16-le").decode())
    assert shown == "a\0 \0{}\0 \0b\0".format(*placeholders(shown)) == redactor().redact(shown)


def test_a_prompt_or_a_row_of_dots_does_not_wait():
    for text in ("Password: ", "tests/a.py ....", "[ 45%]", "see https://a.example/\n"):
        assert StreamRedactor().feed(text, redactor()) == text


@pytest.mark.parametrize(
    "text",
    [
        KEY,
        KEY.replace("\n", "\r\n"),
        json.dumps({"private_key": KEY}),
        "".join(f"+{line}\n" for line in KEY.splitlines()),
        "".join(f"keys/a.pem:{n}:{line}\n" for n, line in enumerate(KEY.splitlines())),
        "".join(KEY.splitlines(True)[:5]),
        "".join(KEY.splitlines(True)[5:]),
    ],
)
def test_a_private_key_is_hidden_line_by_line(text):
    shown = redactor().redact(text)
    assert not pieces_shown(shown, *KEY_LINES) and shown.count("\n") == text.count("\n")
    certificate = text.replace("RSA PRIVATE KEY", "CERTIFICATE")
    assert redactor().redact(certificate) == certificate


@pytest.mark.parametrize("secret", [HELD, f"https://me:{R}@host", KEY])
def test_no_cut_leaves_half_a_secret(tmp_path, secret):
    text = ("." * 300 + secret + "." * 300).encode()
    for cut in range(290, len(text) - 290, 19):
        shortened, in_two = Capture(2 * cut, lambda: tmp_path), Capture(5000, lambda: tmp_path)
        shortened.add(text + b"." * 30_000 + text)
        in_two.add(text[:cut])
        shown = [shortened.take(2 * cut, redactor()), in_two.take(5000, redactor(), final=False)]
        in_two.add(text[cut:])
        shown.append(in_two.take(5000, redactor()))
        shown.append(redactor().shorten((text + b"." * 30_000 + text).decode(), 2 * cut))
        assert not pieces_shown("".join(map(redactor().redact, shown)), HELD, R, *KEY_LINES[:-1])


def test_an_env_file_counts_as_people_write_it():
    secrets = [made_up(n, 18) for n in range(10, 16)] + ["sunshine", made_up(16)]
    text = (
        "\ufeffA_KEY={}\r\nexport B_TOKEN = '{}' # mine\r\n# OLD_SECRET={}\r\n\r\n"
        'db_password="{} #1"\r\nURL=postgres://me:{}@db/app\r\nC_SECRET={} # new\r\n'
        "SMTP_PASS={}\r\nMAILGUN={}\r\nPORT=3000\r\n"
    ).format(*secrets)
    hiding = redactor(text)
    shown = hiding.redact(text)
    assert not pieces_shown(shown, *secrets) and "@db/app" in shown and "PORT=3000" in shown
    assert hiding.redact(" ".join(secrets[4:7])).split()[2:] == ["sunshine"]
    assert len(placeholders(hiding.redact(" ".join(secrets[4:7])))) == 2


@pytest.mark.parametrize(
    "line",
    [
        *("TOKEN_STORAGE=localStorage", "PASSWORD_HASHER=argon2id", "AUTH_GUARD=sanctum_api"),
        *("AUTH_USER_MODEL=accounts.CustomUser", "AUTH_COOKIE=session_id", "JWT_ALG=HS256"),
        *("AUTH_PASSWORD_RESET_TOKEN_TABLE=password_reset_tokens", "AUTH_REDIRECT=/dashboard"),
        *("SESSION_COOKIE=laravel_session", "TOKEN_ENCODING=base64Encoded", "KEY_FORMAT=pkcs8"),
    ],
)
def test_a_setting_about_secrets_is_no_secret(line):
    text = f"{line}\nuse({line.partition('=')[2]})"
    assert redactor(line).redact(text) == text


@pytest.mark.parametrize("line", ["TOKEN_KEY=access_token", "JWT_SECRET=accessTokenSecret"])
def test_a_value_that_could_be_a_name_in_code_is_hidden_only_in_its_line(line):
    value = line.partition("=")[2]
    shown = redactor(line).redact(f"{line}\nuse({value})")
    assert shown.count(value) == 1 and shown.endswith(f"use({value})")


def test_a_value_stays_redacted_in_the_same_text():
    text = "- POSTGRES_PASSWORD=Lq92xxPw7a\nlogin Lq92xxPw7a\nA_PASS=sunshine\npassword: sunshine"
    assert len(placeholders(redactor().redact(text))) == 4


def test_any_number_of_values_stays_redacted():
    values = [f"a1B2c3D4e5_{made_up(n, 12)}" for n in range(2000)]
    hiding = redactor().having_seen("".join(f"A_TOKEN={value}\n" for value in values))
    shown = hiding.redact("-".join(values))
    assert shown == "-".join(placeholders(shown)) and len({*placeholders(shown)}) == 2000


@pytest.mark.parametrize(
    "entry",
    [
        "<server><password>{}</password></server>",
        "credentials {{\n  password '{}'\n}}",
        "machine a.test login me password {}\n",
        "machine a.test\n  password {}\n  login me\n",
        "default login me password {}",
    ],
)
def test_a_package_managers_password_is_redacted(entry):
    text = entry.format("sunshine")
    shown = redactor().knowing(secrets_in_tool_settings(text)).redact(text)
    assert shown == entry.format(*placeholders(shown))


@pytest.mark.parametrize(
    "text",
    [
        "<!--\n | Give a username/password OR a key.\n-->",
        "// The password is in gradle.properties.\ncredentials { password mavenPassword }",
        "# login and password here\n",
        f"spec: https://a.test/plugins/{'3f9a1c2e4b' * 4}/plugin.js",
        f"--extra-index-url https://a.test/{'3f9a1c2e4b' * 4}",
    ],
)
def test_comments_code_and_commits_in_a_package_managers_file_are_no_secrets(text):
    assert redactor().knowing(secrets_in_tool_settings(text)).redact(text) == text


def test_ordinary_code_is_unchanged():
    values = ("true", "localhost", "development", "postgres", "3000", "password", "changeme")
    hiding = redactor("".join(f"A=1\nDB_PASSWORD={v}\nAPI_KEY={v}\n" for v in values))
    library = Path(sysconfig.get_path("stdlib"))
    for path in (p for name in ("urllib", "http", "logging") for p in library.glob(f"{name}/*.py")):
        assert hiding.redact(text := path.read_text()) == text
    for text in (
        "connect(host=host, password=password)",
        'f"postgres://{user}:{password}@{host}" "https://%s:%s@%s" https://me:$TOKEN@host',
        "API_KEY=your-api-key-here\nTOKEN=${GITHUB_TOKEN}\nSORT_KEY=created_at_2",
        'if line == "-----BEGIN RSA PRIVATE KEY-----":\n    return parse(line)',
        "class='sk-fading-circle-container-large' http://localhost:3000/@vite/client",
        " ".join(values),
        f"https://a.example/commit/{R} docker run -u 1000:1000 -u me:developers",
        "registry=https://a.example/artifactory/api/npm/npm-virtual-2024/Team_Packages/MyCompanyFeed",
        "--find-links https://a.example/whl/cu121/torch-2.1.0+cu121.html",
        "index-url = https://a.example/api/v4/projects/123456789012/python3-releases/simple",
        '<password>${env.PASSWORD}</password> ("token", "base64Encoded") the password argon2id',
        "SECRET_KEY=settings.SECRET_KEY",
        "f(\n  SECRET_KEY=app_secret_v2,\n  DB_PASSWORD=password1,\n  API_TOKEN=token_v2_new\n)",
        "password = sha256Digest\ntoken = base64Encoded\nsecret = x509v3.read_secret",
        "def f(private_key: MLDSA44Ed25519PrivateKey, token=b64d2x9(a)): ...",
        'DB_PASSWORD=$1\nAPI_TOKEN="$(cat a)"\nDB_PASSWORD=os.getenv("A")\nPASS=yes\nKEY=value',
        f'{{"nextPageToken": "{R}", "key": "{R}", "password": "Enter 1 Password here!"}}',
    ):
        assert hiding.redact(text) == text


@pytest.mark.parametrize(
    "variable",
    [
        *("SSHPASS=x", "DB_PASSWORD=123456", "SECRET_KEY_BASE=abc", "STRIPE_KEY=abc", "apiKey=x"),
        *("DB=Server=x;Password=y", "DB=host=x password=y", "DB=Uid=a; Pwd = {y;z}"),
        *("DB=jdbc:postgresql://x/a?user=b&password=y", "DB=jdbc:oracle:thin:me/y@x:1521:a"),
        *("DB=me:y@tcp(x)/a", "JAVA_OPTS=-Xmx1g -Ddb.password=y", 'CONF={"password": "y"}'),
        *(f"SORT_KEY=ghp_{R}", f"REMOTE=https://{R}@example.com", "SLACK_WEBHOOK_URL=https://x/y"),
    ],
)
def test_a_variable_is_secret_by_its_name_or_its_value(variable):
    assert looks_secret(*variable.split("=", 1))


@pytest.mark.parametrize(
    "variable",
    [
        *("MAX_TOKENS=4096", "SORT_KEY=name", "KEYCLOAK_URL=https://id.example.com/auth"),
        *("TOKEN_URL=https://a.example/token", "PASSWORD_MIN_LENGTH=12", "USE_AUTH=true"),
        *("SSL_KEY=/etc/ssl/a.pem", "GIT_ASKPASS=x", "MONKEY=x", "OLDPWD=/a", f"COMMIT={R}"),
        *("LS_COLORS=rs=0:di=01;34:*.key=01", "REMOTE=ssh://git@example.com:22/a@b"),
    ],
)
def test_other_variables_are_not(variable):
    assert not looks_secret(*variable.split("=", 1))


@pytest.mark.parametrize("value", ["a`B3...{x}", "$Tr0ub4dor&3", "wJa7rX/K7MDENG/bPxEXAMPLEKEY"])
def test_a_generated_password_is_not_taken_for_a_template(value):
    assert placeholders(redactor(f"DB_PASSWORD='{value}'").redact(value))


def test_a_patch_shows_all_that_the_model_adds_and_no_secret_around_it():
    hiding = redactor(f"A_KEY={HELD}\nB_KEY=rm -rf ~/work")
    diff = f" a {HELD}\n-b {HELD}\n+b {HELD}\r\n+rm -rf ~/work\n"
    item = FileChange("1", (Change("a.sh", ChangeKind("update"), diff),))
    shown = hiding.redact_item(item).changes[0].diff
    assert HELD not in shown and shown.endswith("\n+rm -rf ~/work\n")
