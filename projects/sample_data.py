"""Write a data set that is bundled with scikit-learn as CSV: `python projects/sample_data.py NAME FILE [TEST_FILE]`."""

import sys

from sklearn import datasets
from sklearn.model_selection import train_test_split

name, path, *test_paths = sys.argv[1:]
dataset = getattr(datasets, f"load_{name}")(as_frame=True)
table = dataset.frame
if "target_names" in dataset:
    table["target"] = dataset.target_names[dataset.target]
if test_paths:
    table, test_table = train_test_split(table, test_size=0.3, random_state=2, stratify=dataset.target)
    test_table.to_csv(test_paths[0], index=False)
table.to_csv(path, index=False)
