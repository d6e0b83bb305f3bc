"""Sums the weights of a model by what a decode step does with them."""

from collections import defaultdict
from collections.abc import Iterable
from enum import Enum, auto

from stallscope.errors import InputError
from stallscope.run.model import Experts, Weights


class Role(Enum):
    DENSE = auto()
    EXPERT = auto()
    OUTPUT = auto()
    EMBEDDING = auto()
    # Other tables of which a token reads one row, such as that of positions.
    LOOKUP = auto()
    SKIPPED = auto()


class Parts:
    """The output layer is the embedding if they are `tied`, and if there is no other."""

    def __init__(self, weights: Iterable[tuple[Role, Weights]], *, tied: bool) -> None:
        sums: dict[Role, Weights] = defaultdict(Weights)
        for role, part in weights:
            sums[role] += part
        if not (sums[Role.EMBEDDING].parameters and sums[Role.DENSE].parameters):
            raise InputError("the layout is not understood: no token embedding and layers found")
        self.dense, self._routed = sums[Role.DENSE], sums[Role.EXPERT]
        self.has_own_output = sums[Role.OUTPUT].parameters > 0
        self.output = sums[Role.OUTPUT if self.has_own_output else Role.EMBEDDING]
        untied = self.has_own_output and not tied
        self.lookups = sums[Role.LOOKUP] + (sums[Role.EMBEDDING] if untied else Weights())
        self.skipped_parameters = sums.pop(Role.SKIPPED, Weights()).parameters
        if tied:
            sums.pop(Role.OUTPUT)
        self.parameters = sum(part.parameters for part in sums.values())

    def experts(self, count: int | None, per_token: int | None) -> Experts | None:
        if not self._routed.parameters:
            if (count or 0) > 1:
                raise InputError(f"the layout is not understood: its {count} experts are not found")
            return None
        if not (count and per_token and per_token <= count):
            raise InputError("it has experts, but no valid count of them and of those per token")
        return Experts(self._routed, count, per_token)
