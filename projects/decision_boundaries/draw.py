"""Draw each member's decision boundary beside the vote's: `python draw.py MODEL_URI DATA IMAGE_PATH`."""

import sys

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import voting_mlflow as vm

model_uri, data_path, image_path = sys.argv[1:]
model = vm.load_model(model_uri)
table = pd.read_csv(data_path)
x_column, y_column = model.example
axes_values = [np.linspace(table[name].min() - 0.3, table[name].max() + 0.3, 150) for name in (x_column, y_column)]
grid = pd.DataFrame(
    dict(zip((x_column, y_column), (values.ravel() for values in np.meshgrid(*axes_values)), strict=True))
)
predictions = model.predict(grid, output="members").assign(vote=model.predict(grid))

figure = Figure(figsize=(3.2 * predictions.shape[1], 3.4), layout="constrained")
for axes, name in zip(figure.subplots(1, predictions.shape[1], sharey=True), predictions, strict=True):
    axes.pcolormesh(*axes_values, np.searchsorted(model.classes, predictions[name]).reshape(150, 150), alpha=0.3)
    axes.scatter(
        table[x_column],
        table[y_column],
        c=np.searchsorted(model.classes, table["target"]),
        s=12,
        edgecolors="black",
        lw=0.3,
    )
    axes.set(title=name, xlabel=x_column)
figure.axes[0].set_ylabel(y_column)
figure.savefig(image_path)
print(f"Wrote {image_path}")
