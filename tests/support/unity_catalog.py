"""A fake Databricks workspace on the loopback address, for use with MLflow's real clients.

It keeps a Unity Catalog registry in memory, and proxies tracking requests to an MLflow server. Both
enforce the limits that Databricks documents or that MLflow's clients imply.
"""

import logging
import re
import threading
from contextlib import contextmanager

import requests
from flask import Flask, Response, abort, jsonify, request
from werkzeug.serving import make_server

MAX_TAG_COUNT = 50
MAX_TAG_LENGTH = 256
MAX_DESCRIPTION_LENGTH = 5000


def abort_request(code, message, status=400):
    response = jsonify(error_code=code, message=message)
    response.status_code = status
    abort(response)


def validate_parameter(condition, message):
    if not condition:
        abort_request("INVALID_PARAMETER_VALUE", message)


def require_resource(value):
    return abort_request("RESOURCE_DOES_NOT_EXIST", "It does not exist.", 404) if value is None else value


def set_tag(entity, key, value):
    validate_parameter(
        len(key) < MAX_TAG_LENGTH and not re.search(r"[.,\-=/:]", key), f"The tag key {key} is not allowed."
    )
    validate_parameter(len(value) <= MAX_TAG_LENGTH and value == value.strip(), f"The value of {key} is not allowed.")
    validate_parameter(len({tag["key"] for tag in entity["tags"]} | {key}) <= MAX_TAG_COUNT, "There are too many tags.")
    entity["tags"] = [tag for tag in entity["tags"] if tag["key"] != key] + [{"key": key, "value": value}]


def delete_tag(entity, key):
    entity["tags"].remove(require_resource(next((tag for tag in entity["tags"] if tag["key"] == key), None)))


class Registry:
    """An in-memory registry, with one method per endpoint, named after its HTTP method and path."""

    def __init__(self):
        self.models = {}
        self.versions = {}

    def get_model(self, name):
        validate_parameter(name.count(".") == 2, "Please specify all three levels of the model: catalog.schema.model.")
        return require_resource(self.models.get(name))

    def get_version(self, name, version):
        return require_resource(self.versions.get((name, version)))

    def post_registered_models_create(self, name, description=""):
        validate_parameter(
            re.fullmatch(r"[^. /]+\.[^. /]+\.[^. /]+", name), "Please specify all three levels of the model."
        )
        if name in self.models:
            abort_request("ALREADY_EXISTS", "It exists.", 409)
        self.models[name] = {"name": name, "description": description, "tags": [], "aliases": []}
        return self.get_registered_models_get(name)

    def get_registered_models_get(self, name):
        return {"registered_model": self.get_model(name)}

    def delete_registered_models_delete(self, name):
        del self.models[self.get_model(name)["name"]]

    def post_registered_models_set_tag(self, name, key, value):
        set_tag(self.get_model(name), key, value)

    def delete_registered_models_delete_tag(self, name, key):
        delete_tag(self.get_model(name), key)

    def post_registered_models_alias(self, name, alias, version):
        self.get_version(name, version)
        self.delete_registered_models_alias(name, alias)
        self.get_model(name)["aliases"].append({"alias": alias, "version": version})

    def delete_registered_models_alias(self, name, alias):
        self.get_model(name)["aliases"] = [
            entry for entry in self.get_model(name)["aliases"] if entry["alias"] != alias
        ]

    def get_registered_models_alias(self, name, alias):
        versions = {entry["alias"]: entry["version"] for entry in self.get_model(name)["aliases"]}
        return self.get_model_versions_get(name, versions.get(alias))

    def post_model_versions_create(self, name, source, run_id, description, tags=(), **_):
        version = str(1 + sum(key[0] == self.get_model(name)["name"] for key in self.versions))
        model_version = {"name": name, "version": version, "source": source, "run_id": run_id, "tags": []}
        for tag in tags:
            set_tag(model_version, **tag)
        self.versions[name, version] = model_version | {"status": "PENDING_REGISTRATION"}
        return self.patch_model_versions_update(name, version, description)

    def post_model_versions_finalize(self, name, version):
        self.get_version(name, version)["status"] = "READY"
        return self.get_model_versions_get(name, version)

    def patch_model_versions_update(self, name, version, description):
        validate_parameter(len(description) <= MAX_DESCRIPTION_LENGTH, "The description is too long.")
        self.get_version(name, version)["description"] = description
        return self.get_model_versions_get(name, version)

    def get_model_versions_get(self, name, version):
        aliases = [entry for entry in self.get_model(name)["aliases"] if entry["version"] == version]
        return {"model_version": self.get_version(name, version) | {"aliases": aliases}}

    def get_model_versions_search(self, filter, max_results, page_token="0"):
        """Return one version per page, to exercise pagination."""
        name_match = re.fullmatch(r"name ?= ?'([^']+)'", filter)
        offset = int(page_token)
        validate_parameter(
            name_match and int(max_results) <= 1000, "Versions are searched by name alone, a thousand at a time."
        )
        remaining_versions = [
            entry for key, entry in self.versions.items() if key[0] == self.get_model(name_match[1])["name"]
        ][offset:]
        return {"model_versions": remaining_versions[:1]} | (
            {"next_page_token": str(offset + 1)} if remaining_versions[1:] else {}
        )

    def post_model_versions_set_tag(self, name, version, key, value):
        set_tag(self.get_version(name, version), key, value)

    def post_model_versions_generate_temporary_credentials(self, name, version, operation):
        self.get_version(name, version)
        return {"credentials": {"storage_mode": "DEFAULT_STORAGE"}}


def create_app(tracking_url, registry):
    app = Flask(__name__)
    files = {}
    lock = threading.Lock()
    methods = ["GET", "POST", "PUT", "PATCH", "DELETE"]

    @app.route("/api/2.0/mlflow/unity-catalog/<path:endpoint>", methods=methods)
    def dispatch_registry_request(endpoint):
        handler = getattr(registry, re.sub(r"\W", "_", f"{request.method.lower()}_{endpoint}"))
        with lock:
            return handler(**(request.get_json(silent=True) or request.args.to_dict())) or {}

    @app.post("/api/2.0/fs/<any('create-upload-url', 'create-download-url'):_kind>")
    def create_signed_url(_kind):
        return {"url": f"{request.host_url}files{request.json['path']}"}

    @app.route("/files/<path:path>", methods=["GET", "PUT"])
    def transfer_file(path):
        if request.method == "PUT":
            files[path] = request.get_data()
        return require_resource(files.get(path))

    @app.get("/api/2.0/fs/directories/<path:path>")
    def list_directory(path):
        prefix = path.rstrip("/") + "/"
        child_names = {name.removeprefix(prefix).partition("/")[0] for name in files if name.startswith(prefix)}
        return {
            "contents": [
                {"path": f"/{prefix}{name}", "is_directory": prefix + name not in files} for name in child_names
            ]
        }

    @app.route("/api/<path:endpoint>", methods=methods)
    def proxy_tracking_request(endpoint):
        body = request.get_json(silent=True) or {}
        validate_parameter(
            "source_run_id" not in body.get("filter", ""), "Logged models cannot be searched by their run."
        )
        validate_parameter(
            not endpoint.endswith("experiments/create") or body["name"][0] == "/", "It must be an absolute path."
        )
        response = requests.request(request.method, tracking_url + request.full_path, json=body or None, timeout=120)
        return Response(
            response.content, response.status_code, {"x-databricks-org-id": "7"}, mimetype="application/json"
        )

    return app


@contextmanager
def start_workspace(tracking_url, monkeypatch):
    """Configure MLflow to use the fake workspace, and yield its URL and registry."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    registry = Registry()
    server = make_server("127.0.0.1", 0, create_app(tracking_url, registry), threaded=True)
    url = f"http://127.0.0.1:{server.port}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
    monkeypatch.setenv("DATABRICKS_HOST", url)
    monkeypatch.setenv("DATABRICKS_TOKEN", "stand-in")
    monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")  # the SDK would search for other credentials
    monkeypatch.setenv("MLFLOW_USE_DATABRICKS_SDK_MODEL_ARTIFACTS_REPO_FOR_UC", "false")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield url, registry
    finally:
        server.shutdown()
        server.server_close()
