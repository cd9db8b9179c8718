data: train.csv
test_data: test.csv
target: target
model_name: error-overlap
metric: accuracy
voting: hard
weights: uniform
refit: true
members:
  - name: logistic
    estimator: [sklearn.preprocessing.StandardScaler, sklearn.linear_model.LogisticRegression]
  - name: neighbours
    estimator: [sklearn.preprocessing.StandardScaler, sklearn.neighbors.KNeighborsClassifier]
  - name: tree
    estimator: sklearn.tree.DecisionTreeClassifier
    params: {max_depth: 4, random_state: 0}
