"""A configuration file past a limit is refused before a parser can spend long on it."""

from pathlib import Path

import pytest

from milkweed.config.files import read_config
from milkweed.errors import UsageError

DEPTH, VALUES, SIZE = "the limit is 32 levels", "the limit is 10,000", "256 KiB"
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
EXCESSES = {
    "large.toml": ("#" * (300 << 10), SIZE),
    "dotted.toml": ("a." * 30_000 + "a = 1", DEPTH),
    "quoted.toml": ("'#' . \"=\"." * 9000 + "a = 1", DEPTH),
    "header.toml": ("[" + "a." * 30_000 + "a]", DEPTH),
    "inline.toml": ("a = {b = 1, " + "a." * 30_000 + "a = 1}", DEPTH),
    "after-strings.toml": ('a = """\'""""\nb = \'\'\'"\'\'\'\n' + "a." * 30_000 + "a = 1", DEPTH),
    "arrays.toml": ("a = " + "[\n" * 5000, DEPTH),
    "values.toml": ("include = [" + '"a",' * 20_000 + "]", VALUES),
    "open-string.toml": ('a = "' + '\\"' * 100_000, "not valid TOML"),
    "decimal.toml": ("nodes = " + "9" * 9000, "too long"),
    "hex.toml": ("nodes = 0x" + "f" * 9000, "too large a number"),
    "flow.yaml": ("[" * 100_000, DEPTH),
    "block.yaml": ("- " * 100_000, DEPTH),
    "values.yaml": ("[" + "a," * 100_000 + "]", VALUES),
    "laughs.yaml": (LAUGHS + "? *a60\n: key", VALUES),
    "long-alias.yaml": (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 5000}]", SIZE),
    "circle.yaml": ("&a {? *a : b}", "a key must be a plain word"),
    "escape.yaml": ('a: "\\Uffffffff"', "not valid YAML"),
}


@pytest.mark.parametrize("name", EXCESSES)
def test_the_refusal_names_the_file_and_the_limit(name):
    content, cause = EXCESSES[name]
    Path(name).write_text(content)
    with pytest.raises(UsageError, match=f"^{name}: .*{cause}"):
        read_config(Path(name))


def test_what_is_in_strings_and_comments_does_not_count():
    busy = ".[{," * 3000
    strings = [f'"{busy}"', f"'{busy}'", f'"""{busy}"""', f"'''{busy}'''"]
    Path("a.toml").write_text(f"# {busy}\nlinger = 1.5\nexclude = [{', '.join(strings)}]")
    assert read_config(Path("a.toml")).texts["exclude"].words == [busy] * 4


def test_an_alias_within_the_limits_is_followed():
    tier = "{type: &type file_system, prefix: /fast, max_storage_size: 1024}"
    Path("a.yaml").write_text(f"data_plane: {{hierarchy: [{tier}, {{type: *type, prefix: /d}}]}}")
    assert read_config(Path("a.yaml")).texts["cache"].words == ["/fast:1024"]
