"""How the catalog grows: a node wants a name, the job's leader surveys it, and all take that in."""

from milkweed.agent.listings.intake import Intake
from milkweed.agent.listings.keeping import Keeping
from milkweed.agent.listings.publisher import Publisher
from milkweed.agent.listings.surveyor import Surveyor
from milkweed.agent.listings.wants import Wants

__all__ = ["Intake", "Keeping", "Publisher", "Surveyor", "Wants"]
