"""No part of a secret is left in what a task has said, however that is cut or split."""

import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor.job.masking import masked

SECRET = "QWERTYUIOPASDFGHJKLZXCVBNM"


@given(st.integers(0, 50), st.integers(0, 50), st.integers(1, 30))
def test_no_cut_or_wrapping_shows_a_letter_of_it(start, end, width):
    said = "login with " + "\r\n   ".join(textwrap.wrap(SECRET, width)) + " failed"
    assert not set(masked(said, [SECRET], slice(start, end))) & set(SECRET)


@pytest.mark.parametrize(
    ("said", "secrets", "shown"),
    [
        (f"bad token {SECRET[:6]}...{SECRET[-4:]}!", [SECRET], "bad token ***...***!"),
        ("xx ab cd yy", ["01ab", "cd23"], "xx ab cd yy"),
        ("pässwörd is wrong", ["pässwörd"], "*** is wrong"),
        ("nothing to hide", [SECRET, ""], "nothing to hide"),
    ],
)
def test_the_rest_stays_as_it_was(said, secrets, shown):
    assert masked(said, secrets) == shown
