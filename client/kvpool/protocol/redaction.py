"""Take credentials out of a text that anyone may read. Errors quote URLs and settings as they were given.

Standard library only, for any Python that vLLM has run on.
"""

import os
import re

_HIDDEN = "***"
_URL_USER = re.compile(r"(?<=://)[^\s/]*@")
_URL_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"]+")  # where a signed URL has its signature
_SECRET_NAME = re.compile(r"(^|_)(API_?KEY|AUTH|CONNECTION_STRING|CREDENTIALS?|KEY|PASSW(OR)?D|SALT|SECRET|TOKEN)(_|$)")
_SHORTEST_SECRET = 8  # a value such as "1" is a switch, and occurs in any text


def redacted(text: str) -> str:
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name.upper())]
    for secret in sorted(secrets, key=len, reverse=True):  # one may be part of another
        if len(secret.strip()) >= _SHORTEST_SECRET:
            text = text.replace(secret.strip(), _HIDDEN)
    return _URL_QUERY.sub(rf"\1{_HIDDEN}", _URL_USER.sub(f"{_HIDDEN}@", text))
