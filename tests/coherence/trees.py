"""The small tree that the model tests work on, and the names and operations that they choose from."""

import os

FILES = ["data/a", "data/d/b", "data/d/e/c", "data/f/a", "out/blob", "out/dir/a"]
HARD_LINKS = {"data/hard": "data/d/b", "out/hard": "data/f/a"}
LINKS = {
    "data/to-file": "d/b",
    "data/to-dir": "d/e",
    "data/d/up": "..",
    "data/to-blob": "../out/blob",
    "data/to-out": "../out/dir",
    "data/dangling": "new",
    "data/loop": "loop",
    "way-in": "data/d",
}
NAMES = [
    *FILES,
    *HARD_LINKS,
    *LINKS,
    *(
        "data",
        "data/d",
        "data/d/e",
        "data/f",
        "data/empty",
        "data/new",
        "data/d/new",
        "out/dir",
        "out/new",
    ),
    *(
        "data/to-dir/c",
        "data/to-dir/../b",
        "data/to-out/a",
        "data/d/up/a",
        "way-in/b",
        "way-in/e/c",
    ),
    *(
        "data/new/b",
        "data/new/e/c",
        "data/empty/b",
        "data//d/./b",
        "data/a/",
        "data/d/",
        "data/a/b",
    ),
]
LOOKS = ["read", "read_no_link", "status", "link_status", "target", "access", "listing"]
CHANGES = [
    "overwrite",
    "append",
    "create",
    "chmod",
    "chmod_by_descriptor",
    "touch",
    "unlink",
    "mkdir",
    "rmdir",
]


def plant(root):
    for name in FILES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    (root / "data/empty").mkdir()
    for name, target in HARD_LINKS.items():
        os.link(root / target, root / name)
    for name, target in LINKS.items():
        (root / name).symlink_to(target)
    return str(root)
