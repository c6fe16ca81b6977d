"""A day's rate of requests, second by second."""

import csv
from pathlib import Path

import numpy as np

BURSTS = 12  # In a day.
BURST_FACTORS = (1.5, 2.5)
BURST_SECONDS = (60, 600)


def read(path: Path) -> np.ndarray:
    """From the columns `second` and `requests_per_second`, with straight lines between the rows."""
    with path.open(newline="", encoding="utf-8-sig") as lines:
        try:
            rows = [(row["second"], row["requests_per_second"]) for row in csv.DictReader(lines)]
            seconds, rates = np.array(rows, dtype=float).reshape(-1, 2).T
        except KeyError as error:
            raise ValueError(f"{path} has no column {error}") from None
        except ValueError as error:
            raise ValueError(f"{path} is not a table of numbers: {error}") from None
    if not (len(rates) > 1 and all(np.diff(seconds) > 0) and all(rates >= 0) and any(rates)):
        raise ValueError(f"{path} needs two rows or more, rising seconds, and rates of 0 or more")
    end = 2 * seconds[-1] - seconds[-2]  # The last row lasts as long as the one before it.
    return np.interp(np.arange(seconds[0], end), seconds, rates)


def with_bursts(rates: np.ndarray, seed: int) -> np.ndarray:
    """Each begins and ends at once, at a time of chance."""
    random, rates = np.random.default_rng(seed), rates.copy()
    for _ in range(max(1, round(BURSTS * len(rates) / 86_400))):
        start = random.integers(len(rates))
        rates[start : start + random.integers(*BURST_SECONDS)] *= random.uniform(*BURST_FACTORS)
    return rates
