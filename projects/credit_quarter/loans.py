"""Write three synthetic months of loans: `python loans.py OUTPUT_DIRECTORY`.

From February, the debt ratio matters more, and the export has a column that is filled in only after a default.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

ROW_COUNT = 2000


def make_loans(month: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "loan_id": [f"L{seed}-{number:04}" for number in range(ROW_COUNT)],
            "region": rng.choice(["north", "south", "west"], ROW_COUNT),
            "product": rng.choice(["car", "card", "home"], ROW_COUNT),
            "income": rng.lognormal(10.5, 0.4, ROW_COUNT).round(-2),
            "debt_ratio": rng.beta(2, 4, ROW_COUNT).round(3),
            "late_payments": rng.poisson(0.7, ROW_COUNT),
        }
    )
    log_odds = -3 + 1.2 * table.late_payments + (table["product"] == "card") - 1.5 * (np.log(table.income) - 10.5)
    log_odds += 12 * (month > 1) * (table.debt_ratio - 0.35)
    has_defaulted = rng.logistic(size=ROW_COUNT) < log_odds
    table["defaulted"] = np.where(has_defaulted, "yes", "no")
    return table.assign(collection_calls=has_defaulted * rng.integers(1, 6, ROW_COUNT)) if month > 1 else table


output_directory = Path(sys.argv[1])
january = make_loans(1, seed=1)
tables = {
    "january": january,
    "february": pd.concat([january, make_loans(2, seed=2)]),
    "approval": make_loans(2, seed=3),
    "march": make_loans(1, seed=4),  # the change was temporary
}
for name, table in tables.items():
    table.to_csv(output_directory / f"{name}.csv", index=False)
