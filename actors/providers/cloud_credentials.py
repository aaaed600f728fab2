"""Prints AWS credentials or a Google access token, as the vendor's own library finds them.

It is run as a child process. The libraries read the environment of their process, which in a daemon
is not the caller's, and they block on the network where they cannot be cancelled.
"""

import json
import sys

_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


def aws_credentials(profile: str) -> str:
    from botocore.session import Session

    found = Session(profile=profile or None).get_credentials()
    if found is None:
        sys.exit("There are none. Set AWS_BEARER_TOKEN_BEDROCK, or run `aws configure`.")
    keys = found.get_frozen_credentials()
    return json.dumps([keys.access_key, keys.secret_key, keys.token])


def google_token() -> str:
    import google.auth
    from google.auth.exceptions import DefaultCredentialsError
    from google.auth.transport.requests import Request

    try:
        credentials, _ = google.auth.default(scopes=[_GOOGLE_SCOPE])
    except DefaultCredentialsError as error:
        sys.exit(f"{error} Run `gcloud auth application-default login`.")
    credentials.refresh(Request())
    return str(credentials.token)


if __name__ == "__main__":
    try:
        print(aws_credentials(sys.argv[2]) if sys.argv[1] == "bedrock" else google_token())
    except ImportError:
        extra = sys.argv[1]
        sys.exit(f"It needs an extra. Install triode again with '.[{extra}]' in place of '.'")
    except Exception as error:  # The libraries' messages name the cause, and a traceback hides it.
        sys.exit(str(error))
