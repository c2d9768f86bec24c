from milkweed.abi.layout import Origin
from milkweed.tracing.format.layout import ORIGINS


def test_the_shim_and_the_tracer_number_origins_alike():
    """The shim hands its number to the tracer, which stores it as it comes."""
    stored_as = {code: name for name, code in ORIGINS.items()}
    assert {origin: stored_as.get(origin) for origin in Origin} == {
        Origin.NODE: "local",
        Origin.PEER: "peer",
        Origin.SOURCE: "agent",
    }
