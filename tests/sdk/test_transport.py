import pytest

from hyperfed import ConfigError
from hyperfed.transport import JoinToken
from hyperfed_services.runtime.pki import Authority


@pytest.fixture
def token(tmp_path):
    return JoinToken("s3cret", Authority(tmp_path, "test").cert_pem)


def test_a_join_token_survives_pasting(token):
    assert JoinToken.decode(f" {token.encode()}\r\n") == token
    assert "s3cret" not in repr(token)


def test_a_damaged_join_token_is_refused(token):
    text = token.encode()
    for damaged in ("", "hfj1.a.", text[:-20], text[1:], text + ".x", text + "é"):
        with pytest.raises(ConfigError, match="damaged"):
            JoinToken.decode(damaged)
