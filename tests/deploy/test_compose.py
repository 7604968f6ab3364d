"""docker-compose.yml as Compose itself renders it, run without an engine."""

import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest
import yaml

from headrace_infra.broker.jars import KAFKA_VERSION, classpath
from headrace_infra.broker.java import find_java
from headrace_infra.processes import Child
from tests.support import images, otlp
from tests.support.containers import Container, Site, get, metric, texts_of
from tests.support.programs import program

SERVICES = {"kafka", "learner", "agent", "collector", "jaeger", "prometheus", "grafana"}


def rendered(*options):
    env = {key: value for key, value in os.environ.items() if not key.startswith("COMPOSE_")}
    command = [program("docker-compose"), *options, "config", "--format", "json"]
    result = subprocess.run(command, cwd=images.ROOT, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def seconds(duration):
    return sum(int(count) * {"m": 60, "s": 1}[unit] for count, unit in re.findall(r"(\d+)([ms])", duration))


def test_every_service_is_checked_pinned_unprivileged_and_on_loopback():
    services = rendered()
    assert services.keys() == SERVICES
    assert services["kafka"]["image"] == f"apache/kafka:{KAFKA_VERSION}"
    for service in services.values():
        assert service["healthcheck"]["test"][0] == "CMD"
        assert re.fullmatch(r"[a-z/-]+:v?\d+\.\d+\.\d+", service["image"])
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}
        assert service["cap_drop"] == ["ALL"]
        assert all(Path(mount["source"]).exists() for mount in service["volumes"] if mount["type"] == "bind")
        assert "build" not in service or images.described(service["build"]["target"]).uid > 0
    assert not {"ports", "container_name"} & services["agent"].keys()  # Either would forbid a second one.


def test_the_gpu_profile_swaps_the_learner_for_the_same_one_with_a_gpu():
    cpu, services = rendered()["learner"], rendered("--profile", "gpu")
    assert services.keys() == SERVICES - {"learner"} | {"learner-gpu"}
    gpu = services["learner-gpu"]
    assert {key for key in gpu if gpu[key] != cpu.get(key)} == {"profiles", "networks", "deploy"}
    assert gpu["networks"]["default"]["aliases"] == ["learner"]
    assert gpu["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def test_grafana_is_provisioned_with_the_dashboard_and_this_prometheus():
    services = rendered()
    mounts = {mount["target"]: Path(mount["source"]) for mount in services["grafana"]["volumes"]}

    def provisioned(kind, key):
        [text] = texts_of(mounts[f"/etc/grafana/provisioning/{kind}"]).values()
        return yaml.safe_load(text)[key][0]

    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert str(Path(home).parent) == provisioned("dashboards", "providers")["options"]["path"]
    source, dashboard = provisioned("datasources", "datasources"), json.loads(mounts[home].read_text())
    assert {panel["datasource"]["type"] for panel in dashboard["panels"]} == {source["type"]}
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    scraping = yaml.safe_load(Path(services["prometheus"]["volumes"][0]["source"]).read_text())
    assert source["jsonData"]["timeInterval"] == scraping["global"]["scrape_interval"]


def start_kafka(site, service):
    """The image's script hands its variables to this class of Kafka's, which writes the settings and formats."""
    [volume], [port] = service["volumes"], service["ports"]
    published, config = f"{port['host_ip']}:{port['published']}", site.volume("kafka-config")
    env = {
        key: site.localise(value.replace(published, f"kafka:{port['target']}"), "kafka")
        for key, value in service["environment"].items()
    }
    env["KAFKA_LOG_DIRS"] = env["KAFKA_LOG_DIRS"].replace(volume["target"], str(site.volume(volume["source"])))
    assert env["KAFKA_LOG_DIRS"].startswith(str(site.folder))
    for name in ("server.properties", "log4j2.yaml", "tools-log4j2.yaml"):
        (site.volume("kafka-default") / name).touch()
    java = [find_java(), "-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
    java += ["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
    java += ["-cp", os.pathsep.join(map(str, classpath()))]
    folders = {"default": site.volume("kafka-default"), "mounted": site.volume("kafka-mounted"), "final": config}
    setup = [f"--{kind}-configs-dir={folder}" for kind, folder in folders.items()]
    subprocess.run([*java, "kafka.docker.KafkaDockerWrapper", "setup", *setup], env=env, check=True)
    kafka = Container(site, "kafka", images.Image([], {}), [], {})
    kafka.child = Child([*java, "kafka.Kafka", config / "server.properties"], site.folder / "kafka.log", env)
    site.callback(kafka.child.stop, 0)
    site.containers.append(kafka)
    return kafka


def start(site, name, service, image):
    container = Container(site, name, image, service["command"], service.get("environment", {}))
    for path in (entry.partition(":")[0] for entry in service.get("tmpfs", [])):
        container.mount(path, site.volume(f"{name}-tmpfs"))
    for mount in service["volumes"]:
        if mount["type"] == "bind":
            container.mount_files(mount["target"], texts_of(Path(mount["source"])))
        else:
            container.mount(mount["target"], site.volume(mount["source"]))
    container.start()
    return container


def up(site, services, runnable):
    """Starts each of `runnable` once those that it depends on have passed their own health checks."""
    started, healthy = {}, set()

    def await_health(name):
        def passes(container):
            return container.exec(*services[name]["healthcheck"]["test"][1:]).returncode == 0 or time.sleep(0.5)

        for container in [] if name in healthy else started[name]:
            site.until(lambda container=container: passes(container), f"{container.name} to be healthy")
        healthy.add(name)

    for name, image in runnable.items():
        service = services[name]
        for needed in service.get("depends_on", {}).keys() & services.keys():
            await_health(needed)
        names = [name, *(f"{name}-{number}" for number in range(1, service.get("deploy", {}).get("replicas", 1)))]
        started[name] = [start(site, one, service, image) if image else start_kafka(site, service) for one in names]
    for name in runnable:
        await_health(name)
    return started


def installed(name):
    path = Path(program(name))
    return images.Image([str(path)], {}, files=((path, path),))


def test_the_services_run_as_written_and_the_loop_learns(tmp_path, agent_image):
    program("wget")
    services = rendered()
    runnable = {"kafka": None, "prometheus": installed("prometheus")}
    runnable |= {"learner": images.from_checkout("learner"), "agent": agent_image}
    with (
        otlp.receiver() as (collector, spans, _),
        Site(tmp_path, SERVICES, {"collector:4318": collector.removeprefix("http://")}) as site,
    ):
        started = up(site, services, runnable)
        url, [learner] = site.url("learner", 9464), started["learner"]
        site.until(lambda: metric(url, "return") > 150, "a return far above a random policy's 22")
        site.until(lambda: metric(url, "agents", "reporting") == 2, "both agents to report")

        def ask(path, **params):
            return get(f"{site.url('prometheus', 9090)}/api/v1/{path}", **params).json()["data"]

        site.until(lambda: ask("query", query='headrace_steps_total{job="headrace"} > 0')["result"], "a scrape")
        assert "HeadraceLearnerDown" in json.dumps(ask("rules"))
        # Through the listener that the host gets.
        variable = f"HEADRACE_KAFKA__BOOTSTRAP_SERVERS=kafka:{services['kafka']['ports'][0]['target']}"
        status = learner.exec("env", variable, "headrace", "status", "/etc/headrace/headrace.toml", "--json")
        assert (status.returncode, json.loads(status.stdout)["alerts"]) == (0, [])

        for name in ("agent", "learner"):
            for container in started[name]:
                assert container.stop(seconds(services[name]["stop_grace_period"])) == 0, container.child.last_lines()
        assert {"send", "ingest", "round", "apply"} <= {span.name.split()[0] for span in list(spans.values())}
        assert list(site.volume("learner").glob("data/cartpole/checkpoints/*"))
        assert learner.exec(*services["learner"]["healthcheck"]["test"][1:]).returncode != 0
        assert "No module named 'torch'" in started["agent"][0].exec("python", "-c", "import torch").stderr


@pytest.mark.long
def test_with_the_learner_s_image_built_too_traces_pass_through_the_collector_to_jaeger(tmp_path, agent_image):
    """Jaeger 2 is a build of the collector with the same parts, so its program runs the collector's settings too."""
    jaeger = installed("jaeger")
    runnable = {"kafka": None, "jaeger": jaeger, "collector": jaeger}
    runnable |= {"learner": images.built("learner", tmp_path), "agent": agent_image}
    with Site(tmp_path, SERVICES) as site:
        up(site, rendered(), runnable)
        url, both = f"{site.url('jaeger', 16686)}/api/services", {"headrace-learner", "headrace-agent"}
        site.until(lambda: both <= set(get(url).json()["data"] or ()), "spans of both in Jaeger")
        site.until(lambda: metric(site.url("learner", 9464), "return") > 150, "the loop to learn")
