import pytest

from milkweed.base.sizes import format_size, parse_size
from milkweed.errors import UsageError


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("118111600640", 110 << 30),
        ("110G", 110 << 30),
        (" 110 GB ", 110 << 30),
        ("110\N{NO-BREAK SPACE}gib", 110 << 30),
        ("1.5TiB", 3 << 39),
        (".5k", 512),
        ("64M", 64 << 20),
        ("12 B", 12),
    ],
)
def test_parse(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "G", "12Q", "-5G", "1,5G", "1.5", "1e9", "1 000", "5iB"])
def test_what_is_not_plainly_a_size_is_refused(text):
    with pytest.raises(UsageError, match="is not a size"):
        parse_size(text)


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0 B"), (1023, "1023 B"), (3 << 29, "1.5 GiB"), ((1 << 20) - 1, "1 MiB")],
)
def test_format(size, text):
    assert format_size(size) == text
