"""The Dockerfiles, the compose file and the manifests, against their own tools and against the product."""

import re
import tomllib

import pytest
import typer
import yaml
from packaging.requirements import Requirement

from jetfarm.cli.main import app
from jetfarm.config import load_config
from tests.docker.images import Dockerfile
from tests.docker.tools import DOCKER, ROOT, compose_config, copy_of_docker, flags_of, output_of, tool

PASSWORDS = ("NATS_PASSWORD", "POSTGRES_PASSWORD", "GRAFANA_PASSWORD")
CONFIG = load_config(DOCKER / "config" / "farm.toml")
LEAST_GRACE_S = max(CONFIG.worker.drain_s, CONFIG.gateway.drain_s) + 15
SCRAPED = {
    job["dns_sd_configs"][0]["names"][0]: str(job["dns_sd_configs"][0]["port"])
    for job in yaml.safe_load((DOCKER / "prometheus" / "prometheus.yml").read_text())["scrape_configs"]
}


def check_role(arguments):
    """The product takes the command, and it listens where the probes and Prometheus look."""
    role, *rest = arguments
    typer.main.get_command(app).commands[role].make_context(role, rest)
    if role != "migrate":
        flags = flags_of(arguments)
        assert (flags["--host"], flags["--port"]) == ("0.0.0.0", "8000")
        metrics = "--metrics-" if role == "gateway" else "--"
        assert (flags[f"{metrics}host"], flags[f"{metrics}port"]) == ("0.0.0.0", SCRAPED[role])
        assert role != "worker" or flags["--model"] in CONFIG.models


@pytest.mark.parametrize("name", ["services", "worker-cpu", "worker-vllm"])
def test_an_image_is_pinned_checked_and_not_root(name):
    dockerfile = Dockerfile(DOCKER / f"{name}.Dockerfile")
    assert re.search(r":v?\d+\.\d+\.\d+", dockerfile["FROM"])
    assert int(dockerfile["USER"]) > 0  # Kubernetes cannot tell from a name
    assert any(f"useradd --uid {dockerfile['USER']} " in text for _, text in dockerfile.steps)
    assert any(re.search(r"pip install .*jetfarm\[.*\botel\b", text) for _, text in dockerfile.steps)
    assert dockerfile.health_check[1:] == Dockerfile(DOCKER / "services.Dockerfile").health_check[1:]


def test_the_images_have_the_releases_that_we_test():
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["vllm"]
    (vllm,) = (each for each in map(Requirement, extra) if each.name == "vllm")
    assert Dockerfile(DOCKER / "worker-vllm.Dockerfile")["FROM"].partition(":v")[2] in vllm.specifier
    ours, images = (
        re.findall(r"torch==[\d.]+", path.read_text()) for path in (ROOT / "Makefile", DOCKER / "worker-cpu.Dockerfile")
    )
    assert set(ours) == set(images)


@pytest.mark.parametrize("lacking", PASSWORDS)
def test_compose_refuses_to_go_without_a_password(tmp_path, lacking):
    folder = copy_of_docker(tmp_path)
    (folder / ".env").write_text("".join(f"{name}=given\n" for name in PASSWORDS if name != lacking))
    assert re.search(f"{lacking}.*make-passwords", compose_config(folder, status=1))


def test_passwords_are_private_distinct_and_never_replaced(tmp_path):
    env = copy_of_docker(tmp_path) / ".env"
    env.write_text("POSTGRES_PASSWORD=mine")
    output_of(env.with_name("make-passwords"))
    first = env.read_text()
    output_of(env.with_name("make-passwords"))
    assert env.read_text() == first
    found = re.fullmatch(r"POSTGRES_PASSWORD=mine\nNATS_PASSWORD=(\w{48})\nGRAFANA_PASSWORD=(\w{48})\n", first)
    assert found[1] != found[2]
    assert env.stat().st_mode & 0o777 == 0o600


def test_compose_with_its_gpu_profile_fits_the_product(tmp_path):
    folder = copy_of_docker(tmp_path)
    telemetry = {
        "JETFARM_LOG": "debug",
        "JETFARM_LOG_FORMAT": "json",
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://otel:4318",
    }
    (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in telemetry.items()))
    output_of(folder / "make-passwords")
    services = compose_config(folder, "--profile=gpu")["services"]
    assert services.keys() - compose_config(folder)["services"].keys() == {"worker-gpu"}
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    for service in services.values():
        for mount in service["volumes"]:
            assert mount["type"] == "volume" or (folder / mount["source"]).exists()
        if "build" in service:
            check_role(service["command"])
            assert service["init"]
            assert service["environment"].items() >= telemetry.items()
            assert int(service["stop_grace_period"].removesuffix("s")) >= LEAST_GRACE_S
        else:
            assert re.search(r":v?\d+\.\d+", service["image"])


@pytest.fixture(scope="module")
def manifests():
    found = yaml.safe_load_all(output_of(tool("kubectl"), "kustomize", DOCKER))
    return {(each["kind"], each["metadata"]["name"]): each for each in found}


def test_the_manifests_meet_the_schemas_of_kubernetes(manifests):
    import kubernetes_validate

    for (kind, _), manifest in manifests.items():
        if kind != "ScaledObject":
            kubernetes_validate.validate(manifest, "1.32", strict=True)


@pytest.mark.parametrize("name", ["dispatcher", "ledger", "gateway", "worker-cpu", "worker-gpu"])
def test_a_deployment_fits_the_product(manifests, name):
    template = manifests["Deployment", name]["spec"]["template"]
    pod, (container,) = template["spec"], template["spec"]["containers"]
    role = container["args"][0]
    for each in (container, *pod.get("initContainers", ())):
        check_role(each["args"])
        assert each["image"].startswith("registry.example.com/")
        assert ("JETFARM_DB" in [variable["name"] for variable in each["env"]]) == (role in ("ledger", "gateway"))

    pause_s = int(container["lifecycle"]["preStop"]["exec"]["command"][1]) if role == "gateway" else 0
    assert pod["terminationGracePeriodSeconds"] >= LEAST_GRACE_S + pause_s
    assert pod["shareProcessNamespace"]  # or a role that is stopped as it starts would run on, until it is killed
    assert container["ports"] == [{"name": "http", "containerPort": 8000}]
    for probe, path in (("startup", "/healthz"), ("liveness", "/healthz"), ("readiness", "/readyz?own")):
        assert container[f"{probe}Probe"]["httpGet"] == {"path": path, "port": "http"}

    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    (path,) = (variable["value"] for variable in container["env"] if variable["name"] == "JETFARM_CONFIG")
    folder, _, file = path.rpartition("/")
    assert file in manifests["ConfigMap", mounted[folder]["configMap"]["name"]]["data"]
    assert manifests["Service", role]["spec"]["selector"].items() <= template["metadata"]["labels"].items()


@pytest.mark.parametrize("name", ["worker-cpu", "worker-gpu"])
def test_keda_sets_a_pools_replicas_to_its_models_gauge(manifests, name):
    scaler = manifests["ScaledObject", name]["spec"]
    deployment = manifests["Deployment", scaler["scaleTargetRef"]["name"]]["spec"]
    model = flags_of(deployment["template"]["spec"]["containers"][0]["args"])["--model"]
    (trigger,) = scaler["triggers"]
    assert "replicas" not in deployment
    assert (scaler["minReplicaCount"], scaler["maxReplicaCount"]) == (0, CONFIG.scaling.max_workers)
    assert (trigger["metricType"], trigger["metadata"]["threshold"]) == ("AverageValue", "1")
    assert f'jetfarm_desired_workers{{model="{model}"}}' in trigger["metadata"]["query"]
    prometheus = manifests["Service", "prometheus"]
    namespace, port = prometheus["metadata"]["namespace"], prometheus["spec"]["ports"][0]["port"]
    assert trigger["metadata"]["serverAddress"] == f"http://prometheus.{namespace}.svc:{port}"
