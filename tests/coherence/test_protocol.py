"""The tables of the change protocol."""

import pytest

from milkweed.abi.layout import Change, Phase, Session
from milkweed.coherence.protocol import PHASES, Happening, ParsedNote, advance, parse_notes


def test_the_table_has_every_phase_and_none_leads_back():
    assert set(PHASES) == set(Phase)
    assert all(after > phase for phase, row in PHASES.items() for after in row.values())


@pytest.mark.parametrize(
    ("happenings", "phase"),
    [
        ("CATALOG_MAPPED POOL_READY", Phase.LIVE),
        ("CATALOG_MAPPED POOL_READY CATALOG_MAPPED", Phase.LIVE),  # a restarted agent
        ("POOL_READY", Phase.STARTING),
        ("CATALOG_MAPPED AGENT_FAILED POOL_READY", Phase.BROKEN),
        ("NO_CATALOG AGENT_FAILED", Phase.OVER),
    ],
)
def test_a_session_goes_through_its_phases(happenings, phase):
    session = Session()
    for name in happenings.split():
        advance(session, Happening[name])
    assert session.phase == phase


def test_notes_are_read_as_written():
    notes = [
        ParsedNote(Change.ALTER, b"/a \xff", (1, 7, -3)),
        ParsedNote(Change.REMOVE, b"b", directory=(1, 2, 3)),
    ]
    assert list(parse_notes(b"".join(map(bytes, notes)) + b"\1")) == notes
