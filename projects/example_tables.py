"""Write the synthetic tables of the manual's examples: `python projects/example_tables.py OUTPUT_DIRECTORY`."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

ROW_COUNT = 1000


def make_customers(seed: int, has_price_increase: bool) -> pd.DataFrame:
    """Return labeled customers. After the price increase, those with a high price churn more often."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "customer_id": np.arange(ROW_COUNT) + seed * ROW_COUNT,
            "gender": rng.choice(["female", "male"], ROW_COUNT),
            "age": rng.integers(18, 80, ROW_COUNT),
            "income": np.where(rng.random(ROW_COUNT) < 0.1, np.nan, rng.normal(50, 15, ROW_COUNT).round(2)),
            "contract": rng.choice(["monthly", "yearly"], ROW_COUNT),
            "branch": rng.choice(["007", "012", "100"], ROW_COUNT),
            "tenure": rng.integers(1, 72, ROW_COUNT),
            "price": rng.normal(60 + 20 * has_price_increase, 10, ROW_COUNT).round(2),
            "joined": pd.Timestamp("2022-01-01") + pd.to_timedelta(rng.integers(0, 900, ROW_COUNT), unit="D"),
        }
    )
    log_odds = 1 - 0.06 * table.tenure - 0.03 * table.age + 2.5 * (table.contract == "monthly")
    log_odds += 0.8 * (table.branch == "007") + 5 * has_price_increase * (table.price > 83)
    return table.assign(Churn=np.where(rng.logistic(size=ROW_COUNT) < log_odds, "yes", "no"))


output_directory = Path(sys.argv[1])
output_directory.mkdir(parents=True, exist_ok=True)
old_table = make_customers(seed=1, has_price_increase=False)
new_table = make_customers(seed=2, has_price_increase=True)
tables = {
    "churn": old_table,
    "new": new_table,
    "combined": pd.concat([old_table, new_table]),
    "unlabelled": new_table.drop(columns="Churn"),
    "sample": new_table.drop(columns="Churn").head(20),
    "outcomes": new_table[["customer_id", "Churn"]],
}
for name, table in tables.items():
    table.to_csv(output_directory / f"{name}.csv", index=False)
old_table.to_sql("customers", f"sqlite:///{output_directory}/customers.db", index=False, if_exists="replace")
