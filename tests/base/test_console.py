import os

from milkweed.base.console import printable


def test_only_what_cannot_be_seen_is_escaped():
    assert printable("café 日本語 \\ “a”") == "café 日本語 \\ “a”"
    assert printable("\0\t\n\x7f\x85\u202e") == r"\x00\t\n\x7f\x85\u202e"
    assert printable(os.fsdecode(b"caf\xe9")) == r"caf\xe9"


def test_nothing_gets_through():
    assert printable("".join(map(chr, range(0x10000)))).isprintable()
