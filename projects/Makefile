# `make -C projects NAME` runs one example, in the environment that `make demo` built.
HERE := $(dir $(abspath $(lastword $(MAKEFILE_LIST))))
export PATH := $(HERE)../.venv/bin:$(PATH)
export MLFLOW_TRACKING_URI ?= sqlite:///$(abspath $(HERE)../mlflow.db)
export MLFLOW_DISABLE_TELEMETRY := true
RUN = env mlflow run .. --env-manager local
DATA = env python sample_data.py

.PHONY: hard_against_soft error_overlap decision_boundaries regression tune_then_assemble churn_year credit_quarter

hard_against_soft:
	$(DATA) breast_cancer $@/data.csv
	$(RUN) -P config=$@/config.yaml

error_overlap:
	$(DATA) breast_cancer $@/train.csv $@/test.csv
	$(RUN) -P config=$@/config.yaml

decision_boundaries:
	$(DATA) iris $@/data.csv
	$(RUN) -P config=$@/config.yaml
	env python $@/draw.py models:/decision-boundaries/latest $@/data.csv $@/boundaries.png

regression:
	$(DATA) diabetes $@/data.csv
	$(RUN) -P config=$@/config.yaml

tune_then_assemble:
	$(DATA) wine $@/data.csv
	env voting-mlflow tune --config $@/config.yaml --members linear --json > $@/linear.json
	env voting-mlflow tune --config $@/config.yaml --members lightgbm --json > $@/lightgbm.json
	$(RUN) -e assemble -P config=$@/config.yaml -P members=$$(cat $@/*.json | grep -o 'models:/m-[0-9a-f]*' | paste -sd, -)

churn_year:
	env python $@/customers.py $@
	env voting-mlflow train $@/january.csv --config $@/config.yaml --promote
	env voting-mlflow predict models:/churn-year@champion $@/july.csv --output reasons --keep customer_id --out $@/calls.csv
	env voting-mlflow evaluate models:/churn-year@champion $@/july.csv
	env voting-mlflow evaluate models:/churn-year@champion $@/july.csv --labels $@/outcomes.csv --on customer_id --by gender,region
	env voting-mlflow train $@/october.csv --config $@/config.yaml
	env voting-mlflow promote models:/churn-year/latest $@/december.csv

credit_quarter:
	env python $@/loans.py $@
	env voting-mlflow train $@/january.csv --config $@/config.yaml --run-name january --promote
	env voting-mlflow lineage models:/credit-quarter@champion
	$(RUN) -e retrain -P model_uri=models:/credit-quarter@champion -P data=$@/february.csv -P config=$@/config.yaml -P run_name=february
	env voting-mlflow promote models:/credit-quarter/latest $@/approval.csv --dry-run --json > $@/dry_run.json
	env voting-mlflow promote models:/credit-quarter/latest $@/approval.csv --json > $@/promotion.json
	env voting-mlflow evaluate models:/credit-quarter@champion $@/march.csv --run-name march
	env voting-mlflow promote models:/credit-quarter --rollback
