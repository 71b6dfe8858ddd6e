"""Secrets in a deployment's output."""

import base64
from urllib.parse import quote

from hypothesis import given
from hypothesis import strategies as st

from nodemesh.agent.features.deployments.masking import masked_end

SECRETS = st.text("ABCDEF/+ ", min_size=1, max_size=40).filter(str.strip)
OTHER_TEXT = st.text("xyz\n", max_size=20)


@given(SECRETS, OTHER_TEXT, OTHER_TEXT, st.integers(1, 80))
def test_no_letter_of_a_secret_is_left_wherever_the_output_is_cut(secret, before, after, length):
    assert not set(masked_end(before + secret + after, [secret], length)) & set("ABCDEF/+")


def test_encoded_and_shortened_values_are_hidden_and_the_rest_is_kept():
    secret = "s3cret/pass word"
    assert (
        masked_end(f"GET ?p={quote(secret, safe='')} failed", [secret], 99) == "GET ?p=*** failed"
    )
    assert masked_end(f"bad key {secret[:8]}...", [secret, ""], 99) == "bad key ***..."
    for user in ("a", "ab", "abc"):
        header = base64.b64encode(f"{user}:{secret}".encode()).decode()
        assert len(masked_end(header, [secret], 99)) <= len("useruser***end=")
