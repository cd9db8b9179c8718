data: data.csv
target: target
model_name: demo
max_trials: 4
