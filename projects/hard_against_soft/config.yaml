data: data.csv
target: target
model_name: hard-against-soft
metric: accuracy
max_trials: 4
folds: 3
voting: soft
weights: [2, 1]
members:
  - name: logistic
    estimator: [sklearn.preprocessing.StandardScaler, sklearn.linear_model.LogisticRegression]
    space:
      logisticregression__C: {low: 0.01, high: 100.0, log: true}
  - name: forest
    estimator: sklearn.ensemble.RandomForestClassifier
    params: {n_estimators: 50}
    space:
      max_depth: {low: 2, high: 12}
