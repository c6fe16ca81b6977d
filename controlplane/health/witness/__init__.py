"""Second opinions: before a worker is thrown out, some proxies probe it for themselves.

A failed probe shows only that one process cannot use a worker, and the fault may lie on the way
there. Proxies are the ones that need it, so a monitor or an agent calls a few as witnesses, and
goes by the most favourable finding.
"""

from controlplane.health.witness.answering import Witness
from controlplane.health.witness.asking import Examination, NoFinding, Witnesses

__all__ = ["Examination", "NoFinding", "Witness", "Witnesses"]
