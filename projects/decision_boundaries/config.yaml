data: data.csv
target: target
drop: [sepal width (cm), petal width (cm)]
model_name: decision-boundaries
voting: soft
weights: uniform
refit: true
folds: 3
members:
  - name: 10 neighbours
    estimator: sklearn.neighbors.KNeighborsClassifier
    params: {n_neighbors: 10}
  - name: logistic regression
    estimator: sklearn.linear_model.LogisticRegression
  - name: linear SVM
    estimator: sklearn.svm.LinearSVC
  - name: forest
    estimator: sklearn.ensemble.RandomForestClassifier
    params: {n_estimators: 500, max_depth: 5}
