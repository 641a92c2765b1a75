"""The elite rule: how many of the best candidates a refit uses. There is no bare number."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Annotated, Any, ClassVar

from pydantic import PlainSerializer, PlainValidator

from foreplan.core.errors import SettingsError


@dataclass(frozen=True)
class EliteCount:
    """This many elites, whatever the population."""

    count: int
    name: ClassVar[str] = "count"

    def __post_init__(self) -> None:
        if not isinstance(self.count, Integral) or self.count < 1:
            raise SettingsError(f"an elite count is a whole number from 1, not {self.count!r}")

    def __str__(self) -> str:
        return f"count:{self.count}"


@dataclass(frozen=True)
class EliteRatio:
    """This share of the population, rounded up."""

    ratio: float
    name: ClassVar[str] = "ratio"

    def __post_init__(self) -> None:
        if not isinstance(self.ratio, Real) or not 0 < float(self.ratio) <= 1:
            raise SettingsError(f"an elite ratio is above 0 and at most 1, not {self.ratio!r}")

    def __str__(self) -> str:
        return f"ratio:{float(self.ratio)}"


def resolve_elites(rule: EliteCount | EliteRatio, population: int) -> int:
    if isinstance(rule, EliteRatio):
        # Less a rounding error: 100 * 0.07 in floats would round up to 8.
        return math.ceil(rule.ratio * population * (1 - 1e-14))
    if rule.count > population:
        raise SettingsError(
            f"elites ({rule}) exceeds the population of {population}; "
            "lower elites or raise population"
        )
    return int(rule.count)


def parse_elites(value: Any) -> EliteCount | EliteRatio:
    if isinstance(value, EliteCount | EliteRatio):
        return value
    name, _, number = (part.strip() for part in str(value).lower().partition(":"))
    try:
        if name == "count":
            return EliteCount(int(number))
        if name == "ratio":
            return EliteRatio(float(number))
    except SettingsError:
        raise
    except ValueError:
        pass
    raise SettingsError(
        f"{value!r} is not an elite rule; write 'count:10' or 'ratio:0.1' "
        "(in Python, EliteCount(10) or EliteRatio(0.1))"
    )


EliteRule = Annotated[EliteCount | EliteRatio, PlainValidator(parse_elites), PlainSerializer(str)]
