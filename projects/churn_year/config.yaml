target: churn
model_name: churn-year
members: [linear, lightgbm]
max_trials: 1
drop: [customer_id, gender]
monotone: {tenure: -1}
costs: {fn: 4, fp: 1}
