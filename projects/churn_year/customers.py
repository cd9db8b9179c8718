"""Write a synthetic year of customer data: `python customers.py OUTPUT_DIRECTORY`.

In spring prices rise and a competitor opens in the north, where customers with high prices begin to churn.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

ROW_COUNT = 2000


def make_customers(month: int) -> pd.DataFrame:
    rng = np.random.default_rng(month)
    is_after_spring = month > 3
    table = pd.DataFrame(
        {
            "customer_id": [f"C{month:02}-{number:04}" for number in range(ROW_COUNT)],
            "gender": rng.choice(["female", "male"], ROW_COUNT),
            "region": rng.choice(["north", "south", "west"], ROW_COUNT),
            "contract": rng.choice(["monthly", "yearly"], ROW_COUNT),
            "tenure": rng.integers(1, 72, ROW_COUNT),
            "price": rng.normal(60 + 15 * is_after_spring, 15, ROW_COUNT).round(2),
            "complaints": rng.poisson(0.6, ROW_COUNT),
        }
    )
    log_odds = -1 - 0.07 * table.tenure + 2.5 * (table.contract == "monthly") + 0.8 * table.complaints
    log_odds += 5 * is_after_spring * ((table.region == "north") & (table.price > 65))
    return table.assign(churn=np.where(rng.logistic(size=ROW_COUNT) < log_odds, "yes", "no"))


output_directory = Path(sys.argv[1])
january = make_customers(1)
july = make_customers(7)
tables = {
    "january": january,
    "july": july.drop(columns="churn"),
    "outcomes": july[["customer_id", "churn"]].sample(frac=0.9, random_state=0),
    "october": pd.concat([january, july]),
    "december": make_customers(12),
}
for name, table in tables.items():
    table.to_csv(output_directory / f"{name}.csv", index=False)
