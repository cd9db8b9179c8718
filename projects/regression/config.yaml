data: data.csv
target: target
model_name: regression-vote
members: [linear, knn, svm, random_forest]
max_trials: 4
folds: 3
