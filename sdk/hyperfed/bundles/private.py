"""Recognises the files that never travel in a bundle, whatever the ignore files say."""

import re

INSPECTED_BYTES = 1 << 20
"""How much of a file's beginning is searched for a key."""

_KEY = "a private key"
_CREDENTIALS = "credentials"
_ENVIRONMENT = re.compile(
    rb"\.envrc|.*\.env|\.env[._-](?!(.*\.)?(example|sample|template)$).*", re.S
)
_NAMES = (
    (re.compile(rb"\.git"), "git's history"),
    (_ENVIRONMENT, "an environment file"),
    (re.compile(rb"id_(rsa|dsa|ecdsa|ed25519)(_sk)?|.*\.(key|ppk|p12|pfx|jks)", re.S), _KEY),
    (re.compile(rb"\.(ssh|gnupg|aws|azure|kube|netrc|pypirc|git-credentials)"), _CREDENTIALS),
)

_HEADER = rb"-{4} ?BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)? ?-{4,5}"
# In JSON or in source code, quotes and escaped line breaks stand between a key's lines.
_GAP = rb"""(?:[\s"',]|\\+[rn]|[A-Z][\w-]{1,20}: [^\n\\]{0,100}){0,200}+"""
_KEYS = re.compile(rb"\A\W{0,20}%b\r?\n|%b%b(?:[A-Za-z0-9+]|\\?/){32}" % (_HEADER, _HEADER, _GAP))
_CONTENTS = (
    (b"PRIVATE KEY", _KEYS, _KEY),
    (b"PuTTY-User-Key-File-", re.compile(rb"\A\W{0,20}PuTTY-User-Key-File-\d"), _KEY),
    (b"AGE-SECRET-KEY-1", re.compile(rb"AGE-SECRET-KEY-1[0-9A-Z]{58}"), _KEY),
    (b"client-key-data", re.compile(rb"""client-key-data"?: *["']?LS0t"""), _KEY),
)
_ACCOUNT_FIELDS = (
    (b'"service_account"', b'"private_key"'),  # Google Cloud
    (b'"authorized_user"', b'"refresh_token"'),
    (b'"clientSecret"', b'"tenantId"'),  # Azure
    (b'"appId"', b'"password"', b'"tenant"'),
    (b'"AccessKeyId"', b'"SecretAccessKey"'),  # AWS
)
_JSON_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")


def reason_by_name(name: bytes) -> str:
    """Return what a file or folder of this name is, if it must be left out."""
    lower = name.lower()
    return next((reason for names, reason in _NAMES if names.fullmatch(lower)), "")


def reason_by_content(name: bytes, head: bytes) -> str:
    """Return what a file is, if it must be left out. Code that only mentions keys may stay."""
    for sign, pattern, reason in _CONTENTS:
        if sign in head and pattern.search(head):
            return reason
    if name.lower().endswith(b".pem") and not (b"CERTIFICATE" in head or b"PUBLIC KEY" in head):
        return _KEY
    if _JSON_OBJECT.match(head) and any(all(f in head for f in own) for own in _ACCOUNT_FIELDS):
        return _CREDENTIALS
    return ""
