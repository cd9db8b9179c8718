"""Load-test the model server with 20,000 one-row requests from 16 connections, a tenth of them invalid."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import requests
from processes import start_model_server

from benchmarks.measuring import Workload, measure_process_tree_mb
from benchmarks.serving import build_request_body, post_request
from voting_mlflow.formatting import Table

CONNECTION_COUNT = 16
ROUND_COUNT = 5
REQUESTS_PER_ROUND = 4000


def run_benchmark(workload: Workload) -> Table:
    rows = workload.sample_rows(250)
    results = []
    expected = workload.estimator.predict(rows).tolist()
    numeric_name = workload.estimator.ensemble_.schema.numeric_columns[0].name
    invalid_rows = [rows[:1].assign(**{numeric_name: "word"}), rows[:1].drop(columns=numeric_name)]
    bodies = [
        build_request_body(invalid_rows[index // 10 % 2] if index % 10 == 0 else rows[index : index + 1])
        for index in range(len(rows))
    ]

    def send_requests(connection_index: int) -> Counter[str]:
        outcomes: Counter[str] = Counter()
        with requests.Session() as session:
            for request_index in range(REQUESTS_PER_ROUND // CONNECTION_COUNT):
                index = (request_index + 15 * connection_index) % len(bodies)
                response = post_request(session, server.url, bodies[index])
                is_correct = (
                    response.status_code == 400
                    if index % 10 == 0
                    else response.json().get("predictions") == [expected[index]]
                )
                outcomes["5xx" if response.status_code >= 500 else "correct" if is_correct else "incorrect"] += 1
        return outcomes

    with start_model_server("model") as server, ThreadPoolExecutor(CONNECTION_COUNT) as executor:
        for round_number in range(1, ROUND_COUNT + 1):
            start_time = time.perf_counter()
            outcomes = sum(executor.map(send_requests, range(CONNECTION_COUNT)), Counter[str]())
            requests_per_second = REQUESTS_PER_ROUND / (time.perf_counter() - start_time)
            counts = {outcome: outcomes[outcome] for outcome in ("correct", "incorrect", "5xx")}
            results.append(
                {
                    "requests": round_number * REQUESTS_PER_ROUND,
                    **counts,
                    "per second": requests_per_second,
                    "server MB": measure_process_tree_mb(server.pid),
                }
            )
    return results
