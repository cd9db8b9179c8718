target: defaulted
model_name: credit-quarter
members: [linear, lightgbm]
max_trials: 1
folds: 3
features: [income, debt_ratio, late_payments, product]
monotone: {late_payments: 1}
costs: {fn: 5, fp: 1}
tags: {team: risk}
