"""Prints a model's price tiers. Run as a child process, since the price tables are large."""

import sys
from typing import Any

import msgspec
from genai_prices import Usage, calc_price

from triode.pipeline.config.schema import Price
from triode.pipeline.models.facts import Tiers

_FIELDS = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached": "cache_read_mtok",
    "cache_written": "cache_write_mtok",
}


def look_up(model: str, vendor: str | None) -> Tiers:
    try:
        prices = calc_price(Usage(input_tokens=1), model, provider_id=vendor).model_price
    except LookupError:
        return ()
    rates = {ours: vars(prices).get(theirs) for ours, theirs in _FIELDS.items()}
    starts = {0} | {tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ())}
    return tuple((start, _price_from(start, rates)) for start in sorted(starts))


def _price_from(start: int, rates: dict[str, Any]) -> Price:
    known = {name: _rate_from(start, rate) for name, rate in rates.items() if rate is not None}
    return Price(**{"input": 0.0, "output": 0.0} | known)


def _rate_from(start: int, rate: Any) -> float:
    reached = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= start]
    return float(reached[-1] if reached else getattr(rate, "base", rate))


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(look_up(sys.argv[1], sys.argv[2] or None)))
