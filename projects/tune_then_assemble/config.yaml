data: data.csv
target: target
model_name: assembled
max_trials: 3
